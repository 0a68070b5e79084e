#pragma once

#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::precision {

/// A dispatch mode for the `linear` level. It computes `linear`, `addmm`, `mm` and `matmul` in
/// LibTorch's place wherever their second operand is one of its weights.
class LinearOverride : public torch_ext::DispatchMode {
 public:
  /// Returns the override that this thread's operators go to, or null.
  static const LinearOverride* current();
  /// Whether the current override identifies this tensor by its memory, and so would not recognise
  /// a copy of it.
  static bool is_overridden(const at::Tensor& tensor);

  void dispatch(torch_ext::OperatorCall& call) final;

 private:
  /// Whether the tensor lies in the memory of one of the overridden weights.
  virtual bool covers(const at::Tensor& tensor) const = 0;
  /// Multiplies `input` by a weight that `covers` accepts, and adds `addend` if that is defined.
  /// The result must not be a view. An undefined result leaves the call to LibTorch.
  virtual at::Tensor multiply(const at::Tensor& input, const at::Tensor& weight,
                              const at::Tensor& addend) const = 0;

  at::Tensor compute(const torch_ext::OperatorCall& linear) const;
};

}  // namespace deepshard::precision
