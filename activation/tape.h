#pragma once

#include <deepshard/device/geometry.h>
#include <deepshard/device/operator_watch.h>
#include <deepshard/device/versions.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace deepshard::activation {

/// What a region's first pass did, so that a replay can be held to it. An outside tensor is one
/// that the region reads, but that is neither an argument nor made in it: a weight or a buffer,
/// say.
struct Tape {
  /// A tensor as the region first met it.
  struct Sighting {
    explicit Sighting(const at::Tensor& tensor);

    device::Location location;
    device::VersionStamp stamp;
    bool requires_grad;
    bool leaf;
  };
  struct Step {
    device::Operator op;
    uint64_t digest;
    at::Tensor random_state;
  };
  /// A storage as it was before the first pass.
  struct Copy {
    device::StorageName of;
    at::Tensor bytes;
    bool written;
  };

  /// Null unless that storage has been copied.
  const Copy* copy_of(const device::Location& location) const;
  /// Throws Error, naming the region.
  [[noreturn]] void refuse(std::string_view why) const;

  std::string region;
  bool differentiates = false;  ///< it runs a backward pass of its own
  std::vector<Sighting> arguments;
  std::vector<Sighting> outside;  ///< in the order of first use
  std::vector<Step> steps;
  std::unordered_map<const c10::StorageImpl*, Copy> copies;
};

}  // namespace deepshard::activation
