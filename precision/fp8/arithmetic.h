#pragma once

#include <ATen/core/Tensor.h>

// Nothing here makes the host wait for an accelerator. Scales and amaxes are fp32.
namespace deepshard::fp8 {

/// 448 or 57,344.
double largest(at::ScalarType type);

/// The largest magnitude, or NaN if there is one.
at::Tensor amax_of(const at::Tensor& values);

/// What takes an amax to `limit`, and at most FLT_MAX.
at::Tensor scale_for(const at::Tensor& amax, const at::Tensor& limit);

/// Rounds `values` times `scale` to the nearest. Beyond the type's range, it saturates.
at::Tensor quantise(const at::Tensor& values, const at::Tensor& scale, at::ScalarType type);

/// A matrix in 8 bits, and what restores its size.
struct Quantised {
  at::Tensor values;
  at::Tensor factor;

  Quantised t() const { return {values.t(), factor}; }
};

/// Whether `product` uses that device's own FP8 product for these types.
bool multiplies_natively(at::Device where, at::ScalarType left, at::ScalarType right);

/// Sums in fp32. The result is no view.
at::Tensor product(const Quantised& left, const Quantised& right, at::ScalarType type);

}  // namespace deepshard::fp8
