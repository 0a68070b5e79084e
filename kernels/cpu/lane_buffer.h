#pragma once

#include <c10/core/CPUAllocator.h>
#include <deepshard/kernels/cpu/gemm/gemm.h>

#include <algorithm>

namespace deepshard::kernels::cpu {

/// Returns a row stride for `columns` lanes. It is an odd number of cache lines, so that a column
/// does not fall into a few sets of the cache.
inline int64_t padded_stride(int64_t columns) {
  return ((columns + kLanePadding - 1) / kLanePadding | 1) * kLanePadding;
}

/// An operand of a LaneGemm, or its result.
struct Lanes {
  float* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  float* row(int64_t index) const { return data + index * row_stride; }
  Lanes from(int64_t first_row, int64_t column) const {
    return {row(first_row) + column * column_stride, row_stride, column_stride};
  }
  /// This is for a result, whose lanes are fp32.
  Matrix matrix() const { return {data, row_stride, column_stride, false}; }
};

/// Scratch memory for one operand or result of a LaneGemm. Each call invalidates the one before.
class LaneBuffer {
 public:
  /// Returns uninitialized memory.
  float* floats(int64_t count) {
    if (count > size_) {
      size_ = 0;  // in case the allocation throws
      memory_.clear();
      memory_ = c10::GetCPUAllocator()->allocate(count * sizeof(float));
      size_ = count;
    }
    return static_cast<float*>(memory_.get());
  }

  Lanes blank(int64_t rows, int64_t columns) {
    return {floats(rows * padded_stride(columns)), padded_stride(columns)};
  }

  Lanes zeros(int64_t rows, int64_t columns) {
    const Lanes all = blank(rows, columns);
    std::fill(all.data, all.row(rows), 0.0F);
    return all;
  }

  /// Converts the right operand b[k x n].
  Lanes right(const GemmKernels& kernels, const Matrix& b, int64_t k, int64_t n) {
    const Lanes all = blank(lanes_of(kernels, k), n);
    kernels.to_lanes(b, k, n, all.data, all.row_stride);
    return all;
  }

  /// Converts the left operand a[m x k], unless it consists of lanes already.
  Lanes left(const GemmKernels& kernels, const Matrix& a, int64_t m, int64_t k) {
    if (kernels.elements_per_lane == 1 && !a.is_bf16)
      return {static_cast<float*>(a.data), a.row_stride, a.column_stride};
    if (a.column_stride != 1) {
      const Lanes transposed = right(kernels, a.transposed(), k, m);
      return {transposed.data, 1, transposed.row_stride};
    }
    const Lanes all = blank(m, lanes_of(kernels, k));
    kernels.to_rows(a, m, k, all.data, all.row_stride);
    return all;
  }

  static int64_t lanes_of(const GemmKernels& kernels, int64_t elements) {
    return (elements + kernels.elements_per_lane - 1) / kernels.elements_per_lane;
  }

 private:
  c10::DataPtr memory_;
  int64_t size_ = 0;
};

}  // namespace deepshard::kernels::cpu
