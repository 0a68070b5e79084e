#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/device/dispatch_mode.h>

#include <memory>

namespace c10 {
struct IValue;
}

namespace deepshard::device {

/// Computes the products of some linear layers in LibTorch's place: after all watchers, and above
/// autocast and autograd.
class LinearSubstitute {
 public:
  virtual ~LinearSubstitute() = default;

  /// Whether it knows the tensor's memory for that of one of its weights.
  virtual bool covers(const at::Tensor& tensor) const = 0;
  /// Of two matrices, of which it covers the second. The result is no view, or is undefined to
  /// leave the call to LibTorch.
  virtual at::Tensor multiply(const at::Tensor& input, const at::Tensor& weight) const = 0;
};

/// While one lives, this thread's `linear`, `addmm`, `mm` and `matmul` go to `substitute`, or with
/// null to LibTorch. Those of a backward pass that starts in the scope do not.
class LinearScope {
 public:
  explicit LinearScope(std::shared_ptr<const LinearSubstitute> substitute);
  ~LinearScope();
  LinearScope(const LinearScope&) = delete;
  LinearScope& operator=(const LinearScope&) = delete;

  /// May be null.
  static std::shared_ptr<const LinearSubstitute> current();
  /// Whether there is one that would not recognise a copy of this tensor.
  static bool covers(const at::Tensor& tensor);

 private:
  std::shared_ptr<const LinearSubstitute> substitute_;
  int backward_id_;
  const LinearScope* outer_;
  std::optional<FirstWatcherScope> mode_guard_;
};

/// The call's result, if the present substitute has computed it.
at::Tensor substitute_linear(Operator op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace deepshard::device
