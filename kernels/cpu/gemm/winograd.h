#pragma once

// These are gemm.cpp's transforms for Winograd's F(2x2, 3x3). Each applies a one-dimensional map to
// the rows of a small square, and then to its columns, for a vector of channels at a time.

#include <deepshard/kernels/cpu/gemm/gemm.h>
#include <deepshard/kernels/cpu/gemm/vectors.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

template <int64_t From, int64_t To, class Map>
[[gnu::always_inline]] inline void transform_squares(const Squares& given_from,
                                                     const Squares& given_to, int64_t count,
                                                     int64_t channels, const Map& map) {
  const Squares from = given_from;  // so that the stores below cannot alias them
  const Squares to = given_to;
  for (int64_t square = 0; square < count; ++square) {
    for (int64_t channel = 0; channel < channels; channel += kLanes) {
      const float* in = from.data + square * from.square_stride + channel;
      float* out = to.data + square * to.square_stride + channel;
      Vector rows[From][To];
#pragma GCC unroll 4
      for (int64_t i = 0; i < From; ++i) {
        Vector row[From];
#pragma GCC unroll 4
        for (int64_t j = 0; j < From; ++j)
          row[j] = load(in + i * from.row_stride + j * from.column_stride);
        map(row, rows[i]);
      }
#pragma GCC unroll 4
      for (int64_t j = 0; j < To; ++j) {
        Vector column[From];
        Vector result[To];
#pragma GCC unroll 4
        for (int64_t i = 0; i < From; ++i) column[i] = rows[i][j];
        map(column, result);
#pragma GCC unroll 4
        for (int64_t i = 0; i < To; ++i)
          store(out + i * to.row_stride + j * to.column_stride, result[i]);
      }
    }
  }
}

inline void winograd(Winograd transform, const Squares& from, const Squares& to, int64_t count,
                     int64_t channels) {
  switch (transform) {
    case Winograd::input:
      return transform_squares<4, 4>(from, to, count, channels, [](const Vector* x, Vector* y) {
        y[0] = x[0] - x[2];
        y[1] = x[1] + x[2];
        y[2] = x[2] - x[1];
        y[3] = x[1] - x[3];
      });
    case Winograd::filter:
      return transform_squares<3, 4>(from, to, count, channels, [](const Vector* x, Vector* y) {
        y[0] = x[0];
        y[1] = (x[0] + x[2] + x[1]) * 0.5F;
        y[2] = (x[0] + x[2] - x[1]) * 0.5F;
        y[3] = x[2];
      });
    case Winograd::output:
      return transform_squares<4, 2>(from, to, count, channels, [](const Vector* x, Vector* y) {
        y[0] = x[0] + x[1] + x[2];
        y[1] = x[1] - x[2] - x[3];
      });
    case Winograd::output_gradient:
      return transform_squares<2, 4>(from, to, count, channels, [](const Vector* x, Vector* y) {
        y[0] = x[0];
        y[1] = x[0] + x[1];
        y[2] = x[0] - x[1];
        y[3] = -x[1];
      });
    case Winograd::filter_gradient:
      return transform_squares<4, 3>(from, to, count, channels, [](const Vector* x, Vector* y) {
        y[0] = x[0] + (x[1] + x[2]) * 0.5F;
        y[1] = (x[1] - x[2]) * 0.5F;
        y[2] = (x[1] + x[2]) * 0.5F + x[3];
      });
  }
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
