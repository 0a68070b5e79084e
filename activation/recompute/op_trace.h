#pragma once

#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/versions.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace deepshard::activation {

/// Records what a checkpointed region's forward pass did, so that the recomputation can be checked
/// against it. An outside tensor is one that the region reads, but that is neither an argument nor
/// created in it, such as a parameter or a buffer.
struct OpTrace {
  /// Describes a tensor as it was when the region first used it.
  struct TensorRef {
    explicit TensorRef(const at::Tensor& tensor);

    /// Whether the tensor has been edited since. `now` must view the same elements. An edit through
    /// `.data()` does not change the version, but the sampled hash usually shows it.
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
  /// Holds a storage's bytes as they were before the forward pass.
  struct Copy {
    torch_ext::WeakStorage of;
    at::Tensor bytes;
    bool written;
  };

  /// Memory up to this size is simply copied.
  static constexpr size_t kSmall = size_t{64} << 10;

  /// Returns null unless the storage at `location` has been copied.
  const Copy* copy_of(const torch_ext::Location& location) const;
  /// Whether the region has edited that argument in place.
  bool is_written(size_t argument) const {
    const Copy* copy = copy_of(arguments[argument].location);
    return copy != nullptr && copy->written;
  }
  /// Counts the hooks on the arguments and the outside tensors.
  size_t hook_count() const;

  /// Throws an Error that names the region and gives the reason.
  [[noreturn]] void refuse(std::string_view why) const;

  std::string region;
  /// Whether the region may read the storage around an argument, which therefore must not move.
  bool addresses_storage = false;
  bool differentiates = false;  ///< the region runs a backward pass of its own
  std::vector<TensorRef> arguments;
  std::vector<TensorRef> outside;  ///< in the order of first use
  std::vector<Step> steps;
  size_t needed_steps = 0;  ///< up to the last one that writes to a saved tensor
  /// These small tensors were filled through raw memory. They are in the order of first use.
  std::vector<at::Tensor> fills;
  std::unordered_map<torch_ext::StorageId, Copy> copies;
};

}  // namespace deepshard::activation
