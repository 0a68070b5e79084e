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

/// Floats of 64-byte aligned scratch memory that a GemmKernel needs.
inline constexpr int64_t kGemmScratch = int64_t{640} * 1024;

/// One thread's product. An element's value does not depend on m, n or the instruction set, so
/// callers may split the work among any number of threads.
using GemmKernel = void (*)(const Gemm& gemm, float* scratch);

void gemm_avx2(const Gemm& gemm, float* scratch);
void gemm_avx512(const Gemm& gemm, float* scratch);

}  // namespace deepshard::device::cpu
