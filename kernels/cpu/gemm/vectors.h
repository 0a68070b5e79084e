#pragma once

// These are the few vector operations that gemm.cpp needs, in the instruction set that it is
// compiled for. Those with a `count` touch only that many elements of memory. The count may be
// negative, or above the number of lanes.

#include <deepshard/kernels/elements.h>
#include <immintrin.h>

#include <cstdint>

// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics,
// misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

#ifdef __AVX512F__

using Vector = __m512;
using Words [[gnu::vector_size(64)]] = uint32_t;
constexpr int64_t kRegisters = 32;

inline __mmask16 first_lanes(int64_t count) {
  return count <= 0 ? 0 : count >= 16 ? 0xFFFF : static_cast<__mmask16>((1U << count) - 1);
}
inline Vector load(const float* from) { return _mm512_loadu_ps(from); }
inline Vector load(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
inline Vector load(const Bf16Bits* from, int64_t count) {
  const __m256i narrow = _mm256_maskz_loadu_epi16(first_lanes(count), from);
  return _mm512_castsi512_ps(
      _mm512_maskz_slli_epi32(0xFFFF, _mm512_maskz_cvtepu16_epi32(0xFFFF, narrow), 16));
}
inline void store(float* to, Vector v) { _mm512_storeu_ps(to, v); }
inline void store(float* to, Vector v, int64_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}
inline void store_low_halves(Bf16Bits* to, Words words, int64_t count) {
  _mm256_mask_storeu_epi16(to, first_lanes(count),
                           _mm512_maskz_cvtepi32_epi16(0xFFFF, __builtin_bit_cast(__m512i, words)));
}
inline Vector broadcast(float x) { return _mm512_set1_ps(x); }

/// Returns lanes 8 * half to 8 * half + 7.
inline __m256 eight_lanes(Vector v, int64_t half) {
  return half == 0 ? _mm512_extractf32x8_ps(v, 0) : _mm512_extractf32x8_ps(v, 1);
}

template <int Pattern>
Vector shuffle(Vector a, Vector b) {
  return _mm512_shuffle_ps(a, b, Pattern);
}

/// Returns, in every eight lanes, the low or high four of a and then those of b.
template <bool High>
Vector join_fours(Vector a, Vector b) {
  const __m512i low = _mm512_setr_epi32(0, 1, 2, 3, 16, 17, 18, 19, 8, 9, 10, 11, 24, 25, 26, 27);
  return _mm512_permutex2var_ps(a, _mm512_add_epi32(low, _mm512_set1_epi32(High ? 4 : 0)), b);
}

#else

using Vector = __m256;
using Words [[gnu::vector_size(32)]] = uint32_t;
constexpr int64_t kRegisters = 16;

inline __m256i first_lanes(int64_t count) {
  const auto bound = static_cast<int>(count <= 0 ? 0 : count >= 8 ? 8 : count);
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bound), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vector load(const float* from) { return _mm256_loadu_ps(from); }
inline Vector load(const float* from, int64_t count) {
  return count >= 8 ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
[[gnu::noinline]] inline __m128i load_few(const Bf16Bits* from, int64_t count) {
  Bf16Bits few[8] = {};
  for (int64_t i = 0; i < count; ++i) few[i] = from[i];
  return __builtin_bit_cast(__m128i, few);
}
inline Vector load(const Bf16Bits* from, int64_t count) {
  const __m128i narrow =
      count >= 8 ? _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)) : load_few(from, count);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
}
inline void store(float* to, Vector v) { _mm256_storeu_ps(to, v); }
// Masked stores are slow on AMD's AVX2.
inline void store(float* to, Vector v, int64_t count) {
  count >= 8 ? store(to, v) : _mm256_maskstore_ps(to, first_lanes(count), v);
}
[[gnu::noinline]] inline void store_few(Bf16Bits* to, Words words, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Bf16Bits>(words[i]);
}
inline void store_low_halves(Bf16Bits* to, Words words, int64_t count) {
  if (count < 8) return store_few(to, words, count);
  const auto all = __builtin_bit_cast(__m256i, words);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
inline Vector broadcast(float x) { return _mm256_set1_ps(x); }
inline __m256 eight_lanes(Vector v, int64_t /*half*/) { return v; }

template <int Pattern>
Vector shuffle(Vector a, Vector b) {
  return _mm256_shuffle_ps(a, b, Pattern);
}

template <bool High>
Vector join_fours(Vector a, Vector b) {
  return _mm256_permute2f128_ps(a, b, High ? 0x31 : 0x20);
}

#endif

constexpr int64_t kLanes = sizeof(Vector) / sizeof(float);

/// Returns each value as bf16, in the low half of its lane. It rounds as `narrow` does.
inline Words to_bf16(Vector v) {
  const auto bits = __builtin_bit_cast(Words, v);
  const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return v != v ? Words{} + 0x7FC0 : nearest_even;  // NOLINT(misc-redundant-expression): NaN
}
inline void store(Bf16Bits* to, Vector v, int64_t count) {
#ifdef __AVX512BF16__
  _mm256_mask_storeu_epi16(to, first_lanes(count),
                           __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(v)));
#else
  store_low_halves(to, to_bf16(v), count);
#endif
}

/// A tile needs nearly all registers, and GCC spills sums unless each stays where it is.
inline Vector multiply_add(Vector a, Vector b, Vector c) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

/// Transposes each 8x8 matrix that eight lanes of the vectors form.
[[gnu::always_inline]] inline void transpose_eights(Vector (&v)[8]) {
  Vector quads[8];
  for (int64_t i = 0; i < 8; i += 4) {
    const Vector t0 = shuffle<0x44>(v[i], v[i + 1]);
    const Vector t1 = shuffle<0xEE>(v[i], v[i + 1]);
    const Vector t2 = shuffle<0x44>(v[i + 2], v[i + 3]);
    const Vector t3 = shuffle<0xEE>(v[i + 2], v[i + 3]);
    quads[i] = shuffle<0x88>(t0, t2);
    quads[i + 1] = shuffle<0xDD>(t0, t2);
    quads[i + 2] = shuffle<0x88>(t1, t3);
    quads[i + 3] = shuffle<0xDD>(t1, t3);
  }
  for (int64_t i = 0; i < 4; ++i) {
    v[i] = join_fours<false>(quads[i], quads[i + 4]);
    v[i + 4] = join_fours<true>(quads[i], quads[i + 4]);
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics,
// misc-anonymous-namespace-in-header)
