#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>

namespace deepshard::device {

using ComputeProduct = c10::function_ref<at::Tensor()>;

/// While one lives, this thread's matrix products and convolutions get their results from `supply`,
/// below autograd. An empty one leaves them alone.
class ProductScope {
 public:
  using Supply = std::function<at::Tensor(ComputeProduct)>;

  explicit ProductScope(Supply supply);
  ~ProductScope();
  ProductScope(const ProductScope&) = delete;
  ProductScope& operator=(const ProductScope&) = delete;

 private:
  Supply outer_;
};

/// For the kernels of those operators.
at::Tensor supply_product(ComputeProduct compute);

}  // namespace deepshard::device
