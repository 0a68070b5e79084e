#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <functional>

namespace deepshard::device {

/// From now on, every tensor on this one's storage counts as a parameter.
void mark_parameter(const at::Tensor& tensor);
bool is_parameter(const c10::StorageImpl* storage);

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

/// While one lives, the operators that refuse floating tensors of different types accept them. A
/// layer casts its input to the type of its parameters. Any other operator computes in the widest
/// of the types, or in that of the tensor which it edits. Replays inherit the scope.
class MixedTypeGuard {
 public:
  /// Unless it is empty, `batch_norm` takes the place of LibTorch's.
  explicit MixedTypeGuard(BatchNormFunction batch_norm = {});

 private:
  c10::impl::IncludeDispatchKeyGuard keys_;
  c10::DebugInfoGuard batch_norm_;
};

}  // namespace deepshard::device
