#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/kernels/cpu/processor.h>

namespace deepshard::kernels::cpu {

/// Overrides LibTorch's GELU, layer norm, log-softmax and fused attention with the optimized CPU
/// kernels, on threads with CpuOptions::fused_kernels. One call per process is enough.
void install_layers();

/// Whether the row kernels can read and write this tensor's type and device.
bool fits_row_kernels(const at::Tensor& tensor);

/// Calls work(kernels, element) with the row kernels for the tensor's type, and a value of that
/// type. The tensor must pass `fits_row_kernels`.
template <class Work>
void with_row_kernels(const at::Tensor& tensor, const Work& work) {
  if (tensor.scalar_type() == at::kFloat) return work(row_kernels().fp32, float{});
  work(row_kernels().bf16, Bf16Bits{});
}

/// Returns how many rows of this width make a task for one thread.
inline int64_t rows_per_task(int64_t width) { return 1 + (int64_t{32} << 10) / width; }

}  // namespace deepshard::kernels::cpu
