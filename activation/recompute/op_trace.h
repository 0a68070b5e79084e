#pragma once

#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/versions.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace deepshard::activation {

/// What a region's first pass did, so that a replay can be held to it. An outside tensor is one
/// that the region reads, but that is neither an argument nor made in it: a weight or a buffer,
/// say.
struct OpTrace {
  /// A tensor as the region first met it.
  struct TensorRef {
    explicit TensorRef(const at::Tensor& tensor);

    /// `now` views the same elements. An edit through `.data()` leaves no stamp, but mostly shows.
    bool was_edited(const at::Tensor& now) const {
      return stamp.edited() || torch_ext::sampled_hash(now) != sampled_hash;
    }

    torch_ext::Location location;
    torch_ext::VersionStamp stamp;
    uint64_t sampled_hash;
    bool requires_grad;
    bool leaf;
  };
  struct Step {
    torch_ext::Operator op;
    uint64_t digest;
    at::Tensor random_state;
  };
  /// A storage as it was before the first pass.
  struct Copy {
    torch_ext::WeakStorage of;
    at::Tensor bytes;
    bool written;
  };

  /// Memory up to this size is simply copied.
  static constexpr size_t kSmall = size_t{64} << 10;

  /// Null unless that storage has been copied.
  const Copy* copy_of(const torch_ext::Location& location) const;
  /// Whether the region has edited that argument in place.
  bool is_written(size_t argument) const {
    const Copy* copy = copy_of(arguments[argument].location);
    return copy != nullptr && copy->written;
  }
  /// Of the hooks on the arguments and the outside tensors.
  size_t hook_count() const;

  /// Throws Error, naming the region.
  [[noreturn]] void refuse(std::string_view why) const;

  std::string region;
  bool addresses_storage =
      false;                    ///< it may read around an argument, which therefore must not move
  bool differentiates = false;  ///< it runs a backward pass of its own
  std::vector<TensorRef> arguments;
  std::vector<TensorRef> outside;  ///< in the order of first use
  std::vector<Step> steps;
  size_t needed_steps = 0;  ///< up to the last one that writes to a saved tensor
  std::vector<at::Tensor>
      fills;  ///< small tensors that were filled through raw memory, in the order of first use
  std::unordered_map<torch_ext::StorageId, Copy> copies;
};

}  // namespace deepshard::activation
