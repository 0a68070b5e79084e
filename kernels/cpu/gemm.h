#pragma once

#include <deepshard/kernels/elements.h>

#include <cstdint>

namespace deepshard::kernels::cpu {

/// An input matrix of a matmul. One of the two strides is 1.
template <class Element>
struct OperandOf {
  const Element* data;
  int64_t row_stride;
  int64_t column_stride;
};

/// c[m x n] = a[m x k] * b[k x n], plus c if `accumulate`, or else plus the row `bias` if given.
/// Sums are in fp32, and a bf16 result is rounded once.
template <class Element>
struct GemmOf {
  int64_t m;
  int64_t n;
  int64_t k;
  OperandOf<Element> a;
  OperandOf<Element> b;
  Element* c;
  int64_t c_stride;
  bool accumulate;
  const Element* bias;
};

using Operand = OperandOf<float>;
using Gemm = GemmOf<float>;

/// A kernel needs this many floats of 64-byte aligned scratch memory.
inline constexpr int64_t kGemmScratch = int64_t{640} * 1024;
inline constexpr int64_t kBf16GemmScratch = kGemmScratch + int64_t{512} * 1024;

/// A kernel computes a matmul on one thread. An element's value does not depend on m, n or the
/// instruction set, so callers may split the work among any number of threads.
using GemmKernel = void (*)(const Gemm& gemm, float* scratch);
using Bf16GemmKernel = void (*)(const GemmOf<Bf16Bits>& gemm, float* scratch);

void gemm_avx2(const Gemm& gemm, float* scratch);
void gemm_avx512(const Gemm& gemm, float* scratch);
void gemm_avx512_bf16(const GemmOf<Bf16Bits>& gemm, float* scratch);

}  // namespace deepshard::kernels::cpu
