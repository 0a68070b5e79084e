#pragma once

#include <deepshard/common/api.h>
#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <typeinfo>
#include <vector>

namespace deepshard {

class TrainModes;

struct CheckpointOptions {
  /// Names the region in errors and in the profile. The default is the name of the first module, or
  /// else the callable's type.
  std::string name{};
  /// Whether to save the outputs of matmuls and convolutions, and recompute only the other
  /// operators. The default is the engine's `deepshard.selective_recompute`.
  std::optional<bool> selective{};
};

// These are the parts of `checkpoint` that are not templates. They are not for direct use.
namespace activation {

/// Describes one call of `checkpoint`, with its tensor arguments taken out.
struct CheckpointedCall {
  const std::type_info* callable;
  std::vector<at::Tensor> tensors{};
  std::vector<torch::nn::Module*> modules{};
  /// Repeats the call, with the given tensors in place of `tensors`.
  std::function<void(std::span<const at::Tensor>)> recompute{};
  /// The modes of the modules that are not C++ ones. It may be null.
  std::shared_ptr<const TrainModes> other_modes{};
  bool has_captures = false;  ///< the callable is wrapped in `unchecked_captures`
};

/// While one is alive, this thread's work is recorded as the forward pass of a checkpointed region.
class DEEPSHARD_API CheckpointForward {
 public:
  CheckpointForward(const CheckpointOptions& options, CheckpointedCall call);
  ~CheckpointForward();
  CheckpointForward(const CheckpointForward&) = delete;
  CheckpointForward& operator=(const CheckpointForward&) = delete;

  /// Stores the checkpointed inputs, and drops what autograd has saved.
  void finish();

 private:
  class DEEPSHARD_INTERNAL State;
  std::unique_ptr<State> state_;
};

/// Whether activation checkpointing applies here. It does not when gradients are disabled, or
/// inside a NoCheckpointGuard.
DEEPSHARD_API bool should_recompute();

/// Returns the config's `number_checkpoints`, if it is set and the caller is inside
/// Engine::forward.
DEEPSHARD_API std::optional<int64_t> configured_regions();

}  // namespace activation
}  // namespace deepshard
