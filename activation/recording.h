#pragma once

#include <deepshard/activation/recorder.h>
#include <deepshard/activation/region.h>
#include <deepshard/device/products.h>

namespace deepshard::activation {

/// While one lives, this thread's work is a region's first pass.
class Recording {
 public:
  /// What the region saves also keeps `owner`, which may be null.
  Recording(Region& region, bool selective, std::shared_ptr<void> owner = nullptr);

 private:
  Recorder recorder_;
  device::SavedTensorScope saving_;
  device::ProductScope products_;
  device::WatchScope watching_;
};

}  // namespace deepshard::activation
