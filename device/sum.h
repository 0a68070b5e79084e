#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace deepshard::device {

/// out = parts[0] + parts[1] + ... (+ out, if `accumulate`), in that order, and in fp32 if the
/// types are narrower. The tensors are flat and of one length; a part may be `out` itself.
/// Returns the sum of the squares of `out`, taken in the same pass.
double sum_into(const at::Tensor& out, std::span<const at::Tensor> parts, bool accumulate);

/// Whether the CPU kernels can read and write this tensor directly.
bool fits_cpu_kernels(const at::Tensor& flat);

}  // namespace deepshard::device
