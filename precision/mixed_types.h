#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <deepshard/torch_ext/identity.h>

#include <functional>

namespace deepshard::precision {

/// Makes every tensor on this one's storage count as a parameter from now on.
void mark_parameter(const at::Tensor& tensor);
bool is_parameter(torch_ext::StorageId storage);

/// A call of `batch_norm` that uses the batch's own statistics. All but `input` may be undefined.
struct BatchNormCall {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum;
  double eps;
};

using BatchNormFunction = std::function<at::Tensor(const BatchNormCall&)>;

/// While this guard lives, the operators that refuse floating-point tensors of different types
/// accept them. A layer casts its input to the type of its parameters. Any other operator computes
/// in the widest of the types, or in that of the tensor which it edits. Recomputations inherit this
/// behaviour.
class MixedTypeGuard {
 public:
  /// Unless it is empty, `batch_norm` takes the place of LibTorch's.
  explicit MixedTypeGuard(BatchNormFunction batch_norm = {});

 private:
  torch_ext::DispatchModeGuard mode_;
};

}  // namespace deepshard::precision
