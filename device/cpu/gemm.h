#pragma once

#include <cstdint>

namespace deepshard::device::cpu {

/// A matrix that is read. One of the two strides is 1.
struct Operand {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

/// c[m x n] = a[m x k] * b[k x n], plus c if `accumulate`, or else plus the row `bias` if given.
struct Gemm {
  int64_t m;
  int64_t n;
  int64_t k;
  Operand a;
  Operand b;
  float* c;
  int64_t c_stride;
  bool accumulate;
  const float* bias;
};

/// Floats of 64-byte aligned scratch memory that `streaming_gemm` needs.
inline constexpr int64_t kGemmScratch = int64_t{640} * 1024;

/// One thread's product, with AVX-512. An element's value does not depend on m or n, so callers
/// may split the work among any number of threads.
void streaming_gemm(const Gemm& gemm, float* scratch);

}  // namespace deepshard::device::cpu
