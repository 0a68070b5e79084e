#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace deepshard::kernels {

/// out = parts[0] + parts[1] + ... (+ out, if `accumulate`), in that order, and in fp32 if the
/// types are narrower. The tensors are flat and of one length; a part may be `out` itself.
/// If `squares` is defined, the same pass adds the sum of the squares of `out` to that one double.
void sum_into(const at::Tensor& out, std::span<const at::Tensor> parts, bool accumulate,
              const at::Tensor& squares);

/// Works like `sum_into`, with the rows of a matrix as the parts. Only this form has a kernel on an
/// accelerator.
void sum_rows(const at::Tensor& out, const at::Tensor& rows, bool accumulate,
              const at::Tensor& squares);

/// Whether the CPU kernels can read and write this tensor directly.
bool fits_cpu_kernels(const at::Tensor& flat);

}  // namespace deepshard::kernels
