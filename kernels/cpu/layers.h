#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/kernels/cpu/parallel.h>
#include <deepshard/kernels/cpu/processor.h>

namespace deepshard::kernels::cpu {

/// Overrides LibTorch's GELU, SiLU and log-softmax with the row kernels, on threads with
/// CpuOptions::fused_kernels. One call per process is enough.
void install_layers();

// The rest is for all operators that are built on the row kernels.

/// In shorter rows, most of a vector would be unused.
inline constexpr int64_t kShortestRow = 32;

bool uses_fused_kernels();

/// Whether the row kernels can read and write this tensor's type and device.
bool fits_row_kernels(const at::Tensor& tensor);
/// Whether it is also contiguous, and not empty.
bool is_packed(const at::Tensor& tensor);
/// Whether both are packed, with the same shape and type.
bool are_alike(const at::Tensor& a, const at::Tensor& b);

/// Allocates a contiguous tensor of the same shape and type.
at::Tensor blank_like(const at::Tensor& tensor);

/// Write through the pointer only if the tensor is new: an older one may be a lazy clone.
template <class Element>
Element* elements_of(const at::Tensor& tensor) {
  return static_cast<Element*>(const_cast<void*>(tensor.const_data_ptr()));
}

/// Calls work(kernels, element) with the row kernels for the tensor's type, and a value of that
/// type. The tensor must pass `fits_row_kernels`.
template <class Work>
void with_row_kernels(const at::Tensor& tensor, const Work& work) {
  if (tensor.scalar_type() == at::kFloat) return work(row_kernels().fp32, float{});
  work(row_kernels().bf16, Bf16Bits{});
}

/// Returns how many rows of this width make a task for one thread.
inline int64_t rows_per_task(int64_t width) { return 1 + (int64_t{32} << 10) / width; }

/// Calls work(row) for each row, on all threads.
template <class Work>
void for_each_row(int64_t rows, int64_t width, const Work& work) {
  parallel_parts(rows, rows_per_task(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) work(row);
  });
}

}  // namespace deepshard::kernels::cpu
