#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Generator.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>

#include <functional>
#include <span>
#include <vector>

namespace deepshard::torch_ext {

/// A snapshot of what an operator's result depends on besides its arguments: the ExecutionContext,
/// LibTorch's own modes such as autocast, and the default random generators. Activation
/// checkpointing takes one in the forward pass, and recomputes under it.
class ContextSnapshot {
 public:
  /// Captures this thread's state, with the generators of the CPU and of `devices`.
  explicit ContextSnapshot(std::span<const at::Device> devices);

  /// Runs `work` under the captured state, then restores the current state.
  void run_with(const std::function<void()>& work) const;

  const std::vector<at::Generator>& generators() const { return generators_; }

 private:
  at::ThreadLocalState thread_;
  int backward_id_ = BackwardState::current().id;
  std::vector<at::Generator> generators_;
  std::vector<at::Tensor> states_;
};

}  // namespace deepshard::torch_ext
