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

struct CheckpointOptions {
  /// For errors and the profile. By default, the name of the first module, or the callable's type.
  std::string name{};
  /// Keep the results of matrix products and convolutions, and replay only the other operators.
  /// By default, as the engine's `deepshard.selective_recompute` says.
  std::optional<bool> selective{};
};

// The parts of `checkpoint` that are not templates. Not for direct use.
namespace activation {

/// A call, with its tensors taken out.
struct CheckpointedCall {
  const std::type_info* callable;
  std::vector<at::Tensor> tensors{};
  std::vector<torch::nn::Module*> modules{};
  /// Makes the call again, with these in the place of `tensors`.
  std::function<void(std::span<const at::Tensor>)> recompute{};
};

/// Records this thread's work as the first pass of a region, while it lives.
class DEEPSHARD_API CheckpointForward {
 public:
  CheckpointForward(const CheckpointOptions& options, CheckpointedCall call);
  ~CheckpointForward();
  CheckpointForward(const CheckpointForward&) = delete;
  CheckpointForward& operator=(const CheckpointForward&) = delete;

  /// Keeps the arguments, and drops what autograd has saved.
  void finish();

 private:
  class DEEPSHARD_INTERNAL State;
  std::unique_ptr<State> state_;
};

/// False without gradients, and inside a NoCheckpointGuard.
DEEPSHARD_API bool should_recompute();

/// The engine's `number_checkpoints`, inside its `forward`.
DEEPSHARD_API std::optional<int64_t> configured_regions();

}  // namespace activation
}  // namespace deepshard
