#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace deepshard::torch_ext {

/// A hook on a tensor's gradient which, unlike those of `register_hook`, can be found from the
/// loss.
class GradientHook {
 public:
  virtual ~GradientHook() = default;
  /// Returns the gradient with which backward goes on.
  virtual at::Tensor apply(const at::Tensor& gradient) const = 0;
};

/// `result` must be the only result of its operator. Without a `grad_fn`, it gets no hook.
void add_gradient_hook(const at::Tensor& result, std::shared_ptr<const GradientHook> hook);

/// Returns the hooks that a backward pass from `loss` would run. The loss may be undefined.
std::vector<std::shared_ptr<const GradientHook>> find_gradient_hooks(const at::Tensor& loss);

/// Returns an alias of `tensor`, beyond which `leaves_before_marks` does not look.
at::Tensor marked_alias(const at::Tensor& tensor);
/// Returns the leaves that a backward pass from `loss` reaches other than through a marked alias.
std::vector<at::Tensor> leaves_before_marks(const at::Tensor& loss);

}  // namespace deepshard::torch_ext
