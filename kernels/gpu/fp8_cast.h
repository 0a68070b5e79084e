#pragma once

#include <ATen/core/Tensor.h>

// These are FP8's casts on an accelerator. They give the bits of the operators in
// precision/fp8, in three launches for a tensor.
namespace deepshard::kernels::gpu {

bool fits_fp8_kernels(const at::Tensor& values);

/// The scalar tensors are fp32, on the device. gpu::Fp8Scale describes the fields.
struct Fp8ScaleOptions {
  at::Tensor limit;
  std::optional<at::Tensor> delayed;
  std::optional<at::Tensor> seen;
  double carried;
  double most_scaled;
  double most_waste;
};

/// Returns the values' scale, and the factor that undoes it.
std::tuple<at::Tensor, at::Tensor> fp8_scale(const at::Tensor& values,
                                             const Fp8ScaleOptions& options);

/// The result has the values' strides.
at::Tensor fp8_cast(const at::Tensor& values, const at::Tensor& scale, at::ScalarType type);

}  // namespace deepshard::kernels::gpu
