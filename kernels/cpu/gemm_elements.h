#pragma once

// This header defines how gemm.cpp reads, multiplies and writes its type of element. A packed lane
// holds one fp32, or two bf16 that follow each other in depth, which one instruction multiplies and
// sums into fp32.

#include <deepshard/kernels/cpu/gemm.h>
#include <deepshard/kernels/cpu/vectors.h>

// NOLINTBEGIN(portability-simd-intrinsics, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

#ifdef DEEPSHARD_GEMM_BF16

using Element = Bf16Bits;

inline __m512i load_widened(const Element* from, int64_t count) {
  return _mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_maskz_loadu_epi16(first_lanes(count), from));
}
inline __m512i to_upper_halves(__m512i v) { return _mm512_maskz_slli_epi32(0xFFFF, v, 16); }

/// Loads a lane for each of `lines` adjacent lines, of which `depth` elements are left.
inline Vector load_across(const Element* from, int64_t stride, int64_t lines, int64_t depth) {
  const __m512i second = load_widened(from + stride, depth > 1 ? lines : 0);
  return _mm512_castsi512_ps(_mm512_or_si512(load_widened(from, lines), to_upper_halves(second)));
}

/// Loads the lanes of one line, of which `depth` elements are left.
inline Vector load_along(const Element* from, int64_t depth) {
  return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(depth >= 32 ? ~0U : (1U << depth) - 1, from));
}

inline Vector multiply_lanes(Vector a, Vector b, Vector sum) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline Vector load_results(const Element* from, int64_t count) {
  return _mm512_castsi512_ps(to_upper_halves(load_widened(from, count)));
}

inline void store_results(Element* to, Vector values, int64_t count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count),
                           __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(values)));
}

#else

using Element = float;

inline Vector load_across(const Element* from, int64_t /*stride*/, int64_t lines,
                          int64_t /*depth*/) {
  return load(from, first_lanes(lines));
}
inline Vector load_along(const Element* from, int64_t depth) {
  return load(from, first_lanes(depth));
}
inline Vector multiply_lanes(Vector a, Vector b, Vector sum) { return multiply_add(a, b, sum); }

// Masked stores are slow on AMD's AVX2.
inline Vector load_results(const Element* from, int64_t count) {
  return count == kLanes ? load(from) : load(from, first_lanes(count));
}
inline void store_results(Element* to, Vector values, int64_t count) {
  count == kLanes ? store(to, values) : store(to, values, first_lanes(count));
}

#endif

constexpr int64_t kPerLane = 4 / sizeof(Element);

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(portability-simd-intrinsics, misc-anonymous-namespace-in-header)
