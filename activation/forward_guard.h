#pragma once

#include <deepshard/activation/op_tracer.h>
#include <deepshard/activation/region.h>
#include <deepshard/device/products.h>

namespace deepshard::activation {

/// While one lives, this thread's work is a region's first pass.
class ForwardGuard {
 public:
  /// What the region saves also keeps `owner`, which may be null.
  ForwardGuard(CheckpointedRegion& region, bool selective, std::shared_ptr<void> owner = nullptr);

 private:
  OpTracer tracer_;
  device::SavedTensorHooksGuard saving_;
  device::ProductScope products_;
  device::DispatchModeGuard mode_guard_;
};

}  // namespace deepshard::activation
