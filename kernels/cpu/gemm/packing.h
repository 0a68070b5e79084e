#pragma once

// This header converts gemm.cpp's operands to lanes. A lane holds one fp32, or two bf16 that follow
// each other in depth, which one instruction multiplies and sums into fp32.

#include <deepshard/kernels/cpu/gemm/gemm.h>
#include <deepshard/kernels/cpu/gemm/vectors.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics,
// misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

#ifdef __AVX512BF16__

constexpr int64_t kPerLane = 2;

inline Words load_low_halves(const Bf16Bits* from, int64_t count) {
  return __builtin_bit_cast(Words, load(from, count)) >> 16;
}
inline Words load_low_halves(const float* from, int64_t count) {
  const auto narrow = __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(load(from, count)));
  return __builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(0xFFFF, narrow));
}

/// Loads a lane for each of `lines` adjacent lines, of which `depth` elements are left.
template <class Element>
Vector load_across(const Element* from, int64_t stride, int64_t lines, int64_t depth) {
  const Words second = load_low_halves(from + stride, depth > 1 ? lines : 0);
  return __builtin_bit_cast(Vector, load_low_halves(from, lines) | second << 16);
}

/// Loads the lanes of one line, of which `depth` elements are left.
inline Vector load_along(const Bf16Bits* from, int64_t depth) {
  return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(depth >= 32 ? ~0U : (1U << depth) - 1, from));
}
inline Vector load_along(const float* from, int64_t depth) {
  return __builtin_bit_cast(
      Vector, _mm512_cvtne2ps_pbh(load(from + kLanes, depth - kLanes), load(from, depth)));
}

inline Vector multiply_lanes(Vector a, Vector b, Vector sum) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

#else

constexpr int64_t kPerLane = 1;

template <class Element>
Vector load_across(const Element* from, int64_t /*stride*/, int64_t lines, int64_t /*depth*/) {
  return load(from, lines);
}
template <class Element>
Vector load_along(const Element* from, int64_t depth) {
  return load(from, depth);
}
inline Vector multiply_lanes(Vector a, Vector b, Vector sum) { return multiply_add(a, b, sum); }

#endif

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
constexpr int64_t lanes_for(int64_t depth) { return (depth + kPerLane - 1) / kPerLane; }

/// Calls work(elements) with a pointer of the matrix's type.
template <class Work>
[[gnu::always_inline]] inline void with_elements(const Matrix& matrix, const Work& work) {
  if (matrix.is_bf16) return work(static_cast<Bf16Bits*>(matrix.data));
  work(static_cast<float*>(matrix.data));
}

/// Part of an operand: `width` lines of `depth` elements. The lines are the matrix's columns.
struct Block {
  Matrix matrix;
  int64_t depth;
  int64_t width;
};

// Packing writes panels of `Panel` lines, a line's lane p at p * Panel + line, padded with zeros.
// It writes eight lines at a time, so it may overrun a narrower panel by a few floats.

template <int64_t Panel, class Element>
void pack_adjacent_lines(const Element* from, int64_t stride, int64_t depth, int64_t width,
                         float* to) {
  const int64_t lanes = lanes_for(depth);
  const auto pack_lanes = [&](int64_t first, int64_t count, int64_t line, int64_t lines) {
#pragma GCC unroll 8
    for (int64_t p = first; p < first + count; ++p) {
      const Element* in = from + p * kPerLane * stride + line;
      float* out = to + line * lanes + p * Panel;
      const int64_t left = count == 8 ? kPerLane : depth - p * kPerLane;
      if constexpr (Panel <= 8) {
        const __m256 all = eight_lanes(load_across(in, stride, smaller(8, lines), left), 0);
        if (Panel == 8 || p + 1 < lanes) {
          _mm256_storeu_ps(out, all);
        } else {  // the next panel has begun
          for (int64_t i = 0; i < Panel; ++i) out[i] = all[i];
        }
      } else {
#pragma GCC unroll 4
        for (int64_t i = 0; i < Panel; i += kLanes)
          store(out + i, load_across(in + i, stride, lines - i, left));
      }
    }
  };
  constexpr int64_t kRead = round_up(Panel, 8);
  int64_t first = 0;
  for (; (first + 8) * kPerLane <= depth; first += 8) {
    int64_t line = 0;
    for (; line + kRead <= width; line += Panel) pack_lanes(first, 8, line, kRead);
    for (; line < width; line += Panel) pack_lanes(first, 8, line, width - line);
  }
  for (; first < lanes; ++first) {
    for (int64_t line = 0; line < width; line += Panel) pack_lanes(first, 1, line, width - line);
  }
}

/// Transposes up to eight lines, so that lane p of each is at to[p * stride + line].
template <class Element>
[[gnu::always_inline]] inline void transpose_lines(const Element* from, int64_t line_stride,
                                                   int64_t lines, int64_t depth, float* to,
                                                   int64_t stride) {
  const auto transpose = [&](int64_t p, int64_t left) __attribute__((always_inline)) {
    Vector v[8];
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; ++i)
      v[i] = i < lines ? load_along(from + i * line_stride + p * kPerLane, left) : Vector{};
    transpose_eights(v);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) {
      if (i < lanes_for(left))
        _mm256_storeu_ps(to + (p + i) * stride, eight_lanes(v[i % 8], i / 8));
    }
  };
  int64_t p = 0;
  for (; (p + kLanes) * kPerLane <= depth; p += kLanes) transpose(p, kLanes * kPerLane);
  if (p * kPerLane < depth) transpose(p, depth - p * kPerLane);
}

template <int64_t Panel, class Element>
void pack_separate_lines(const Element* from, int64_t stride, int64_t depth, int64_t width,
                         float* to) {
  constexpr int64_t kStep = smaller(Panel, 8);
  const int64_t lanes = lanes_for(depth);
  for (int64_t line = 0; line < round_up(width, Panel); line += kStep) {
    float* out = to + line / Panel * Panel * lanes + line % Panel;
    if (line + kStep <= width) {
      transpose_lines(from + line * stride, stride, kStep, depth, out, Panel);
    } else {
      transpose_lines(from + line * stride, stride, width - line, depth, out, Panel);
    }
  }
}

template <int64_t Panel>
[[gnu::noinline]] void pack(const Block& from, float* to) {
  const Matrix& matrix = from.matrix;
  with_elements(matrix, [&](const auto* data) {
    if (matrix.column_stride == 1)
      return pack_adjacent_lines<Panel>(data, matrix.row_stride, from.depth, from.width, to);
    pack_separate_lines<Panel>(data, matrix.column_stride, from.depth, from.width, to);
  });
}

inline void to_lanes(const Matrix& from, int64_t k, int64_t n, float* to, int64_t stride) {
  const int64_t padded = round_up(n, kLanePadding);
  const int64_t row_stride = from.row_stride;
  const int64_t column_stride = from.column_stride;
  with_elements(from, [&](const auto* data) {
    if (column_stride != 1) {
      for (int64_t j = 0; j < padded; j += 8)
        transpose_lines(data + j * column_stride, column_stride, n - j, k, to + j, stride);
      return;
    }
    for (int64_t p = 0; p < k; p += kPerLane, to += stride) {
      for (int64_t j = 0; j < padded; j += kLanes)
        store(to + j, load_across(data + p * row_stride + j, row_stride, n - j, k - p));
    }
  });
}

inline void to_rows(const Matrix& from, int64_t m, int64_t k, float* to, int64_t stride) {
  constexpr int64_t kWhole = kLanes * kPerLane;
  const int64_t row_stride = from.row_stride;
  with_elements(from, [&](const auto* data) {
    for (int64_t i = 0; i < m; ++i, data += row_stride, to += stride) {
      int64_t p = 0;
      for (; p + kWhole <= k; p += kWhole) store(to + p / kPerLane, load_along(data + p, kWhole));
      if (p < k) store(to + p / kPerLane, load_along(data + p, k - p), lanes_for(k - p));
    }
  });
}

inline void store_rows(const float* from, int64_t stride, int64_t m, int64_t n, const Matrix& to) {
  const int64_t row_stride = to.row_stride;
  with_elements(to, [&](auto* data) {
    for (int64_t i = 0; i < m; ++i, from += stride, data += row_stride) {
      int64_t j = 0;
      for (; j + kLanes <= n; j += kLanes) store(data + j, load(from + j), kLanes);
      if (j < n) store(data + j, load(from + j, n - j), n - j);
    }
  });
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics,
// misc-anonymous-namespace-in-header)
