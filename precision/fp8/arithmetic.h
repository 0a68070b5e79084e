#pragma once

#include <ATen/core/Tensor.h>

// Nothing here makes the host wait for an accelerator. Scales and amaxes are fp32.
namespace deepshard::fp8 {

/// Returns the largest finite value of an FP8 type: 448 for e4m3, or 57,344 for e5m2.
double largest(at::ScalarType type);

/// Returns the largest magnitude, or NaN if any element is NaN.
at::Tensor amax_of(const at::Tensor& values);

/// Returns the scale that maps `amax` to `limit`, but at most FLT_MAX.
at::Tensor scale_for(const at::Tensor& amax, const at::Tensor& limit);

/// Rounds `values` times `scale` to the nearest value of `type`, and saturates beyond its range.
at::Tensor quantise(const at::Tensor& values, const at::Tensor& scale, at::ScalarType type);

/// An FP8 matrix, and the factor that undoes its scale.
struct Quantised {
  at::Tensor values;
  at::Tensor factor;

  Quantised t() const { return {values.t(), factor}; }
};

/// Whether `scaled_matmul` uses that device's native FP8 matmul for these types.
bool multiplies_natively(at::Device where, at::ScalarType left, at::ScalarType right);

/// Multiplies two FP8 matrices, accumulating in fp32. The result is not a view.
at::Tensor scaled_matmul(const Quantised& left, const Quantised& right, at::ScalarType type);

}  // namespace deepshard::fp8
