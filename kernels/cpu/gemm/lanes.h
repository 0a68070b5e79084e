#pragma once

// This is gemm.cpp's kernel for a LaneGemm. Attention, convolutions and thin matmuls use it.

#include <deepshard/kernels/cpu/gemm/packing.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kLaneTileRows = 6;
constexpr int64_t kLaneTileVectors = kRegisters / 8;

template <int64_t Rows, int64_t Vectors, bool HasOffsets>
[[gnu::noinline]] void multiply_lane_tile(const LaneGemm& g, int64_t row, int64_t column) {
  Vector sum[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 8
  for (int64_t r = 0; r < Rows; ++r) {
    a[r] = g.a + (HasOffsets ? g.a_row_offsets[row + r] : (row + r) * g.a_row_stride);
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) sum[r][v] = Vector{};
  }
  const float* b = g.b + column;
  const int64_t a_step = g.a_lane_stride;
  const int64_t b_step = g.b_lane_stride;
  const int32_t* offsets = g.a_lane_offsets;
  const int64_t lanes = g.lanes;
#pragma GCC unroll 2
  for (int64_t p = 0; p < lanes; ++p, b += b_step) {
    const int64_t at = HasOffsets ? offsets[p] : p * a_step;
    Vector columns[Vectors];
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v) columns[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int64_t r = 0; r < Rows; ++r) {
      const Vector value = broadcast(a[r][at]);
#pragma GCC unroll 4
      for (int64_t v = 0; v < Vectors; ++v)
        sum[r][v] = multiply_lanes(value, columns[v], sum[r][v]);
    }
  }
  float* c = g.c + row * g.c_stride + column;
  const int64_t stride = g.c_stride;
  const bool accumulate = g.accumulate;
#pragma GCC unroll 8
  for (int64_t r = 0; r < Rows; ++r, c += stride) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < Vectors; ++v)
      store(c + v * kLanes, accumulate ? sum[r][v] + load(c + v * kLanes) : sum[r][v]);
  }
}

using LaneTile = void (*)(const LaneGemm&, int64_t, int64_t);

template <bool HasOffsets, int64_t Vectors = kLaneTileVectors>
LaneTile lane_tile_for(int64_t rows, int64_t columns) {
  if constexpr (Vectors > 1) {
    if (columns <= (Vectors - 1) * kLanes)
      return lane_tile_for<HasOffsets, Vectors - 1>(rows, columns);
  }
  static constexpr LaneTile kByRows[] = {
      multiply_lane_tile<1, Vectors, HasOffsets>, multiply_lane_tile<2, Vectors, HasOffsets>,
      multiply_lane_tile<3, Vectors, HasOffsets>, multiply_lane_tile<4, Vectors, HasOffsets>,
      multiply_lane_tile<5, Vectors, HasOffsets>, multiply_lane_tile<6, Vectors, HasOffsets>};
  return kByRows[rows - 1];
}

inline void multiply_lane_matrices(const LaneGemm& g) {
  for (int64_t column = 0; column < g.n; column += kLaneTileVectors * kLanes) {
    for (int64_t row = 0, rows = 0; row < g.m; row += rows) {
      // Fewer than four rows have too few sums to keep the processor busy.
      const int64_t left = g.m - row;
      rows = left <= kLaneTileRows ? left : left < kLaneTileRows + 4 ? 4 : kLaneTileRows;
      (g.a_row_offsets != nullptr ? lane_tile_for<true>(rows, g.n - column)
                                  : lane_tile_for<false>(rows, g.n - column))(g, row, column);
    }
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
