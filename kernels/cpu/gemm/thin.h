#pragma once

// This is gemm.cpp's path for a result with few rows or few columns, as in LoRA or in a recurrent
// cell. The large operand is then used too little to pay for packing it, so it is read as it lies.
// The sums are taken in the same order as on the packed path.

#include <deepshard/kernels/cpu/gemm/lanes.h>

// NOLINTBEGIN(misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kThin = 16;
constexpr int64_t kThinPart = 192;  // of the long side, at a time

/// The scratch memory of a thin matmul.
struct ThinScratch {
  float* thin;  ///< the whole thin operand: kThin floats for each lane
  float* part;  ///< a block of the large operand
  float* sums;  ///< kThin * kThinPart floats
};

/// Calls visit(sum, element) for each element of matrix[m x n].
template <class Visit>
void for_each_element(float* sums, int64_t stride, const Matrix& matrix, int64_t m, int64_t n,
                      const Visit& visit) {
  const int64_t row_stride = matrix.row_stride;
  const int64_t column_stride = matrix.column_stride;
  with_elements(matrix, [&](auto* data) {
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j < n; ++j)
        visit(sums[i * stride + j], data[i * row_stride + j * column_stride]);
    }
  });
}

/// Either n is thin and `a` is stored by rows, or m is thin and `b` is stored by rows. The result
/// and the addend may have any strides.
inline void multiply_thin(const Gemm& g, bool has_thin_columns, int64_t depth,
                          const ThinScratch& scratch) {
  to_lanes(has_thin_columns ? g.b : g.a.transposed(), g.k, has_thin_columns ? g.n : g.m,
           scratch.thin, kThin);
  const int64_t side = has_thin_columns ? g.m : g.n;
  const int64_t step = has_thin_columns ? 4 * kLaneTileRows : kThinPart;
  const int64_t stride = has_thin_columns ? kThin : kThinPart;
  const bool has_addend = g.addend.data != nullptr;
  for (int64_t first = 0; first < side; first += step) {
    const int64_t row = has_thin_columns ? first : 0;
    const int64_t column = has_thin_columns ? 0 : first;
    const int64_t m = has_thin_columns ? smaller(step, side - first) : g.m;
    const int64_t n = has_thin_columns ? g.n : smaller(step, side - first);
    if (has_addend) {
      for (int64_t i = 0; i < m * stride; i += kLanes) store(scratch.sums + i, Vector{});
      for_each_element(scratch.sums, stride, g.addend.from(row, column), m, n,
                       [](float& sum, auto value) { sum = widen(value); });
    }
    for (int64_t p = 0; p < g.k; p += depth) {
      const int64_t k = smaller(depth, g.k - p);
      const Matrix large = has_thin_columns ? g.a.from(row, p) : g.b.from(p, column);
      const bool is_lanes =
          kPerLane == 1 && !large.is_bf16 && (has_thin_columns || n % kLanes == 0);
      const float* lanes = is_lanes ? static_cast<const float*>(large.data) : scratch.part;
      const int64_t apart = is_lanes           ? large.row_stride
                            : has_thin_columns ? lanes_for(depth)
                                               : kThinPart + kLanePadding;
      if (!is_lanes && has_thin_columns) to_rows(large, m, k, scratch.part, apart);
      if (!is_lanes && !has_thin_columns) to_lanes(large, k, n, scratch.part, apart);
      const float* thin = scratch.thin + lanes_for(p) * kThin;
      const bool adds = has_addend || p > 0;
      multiply_lane_matrices(has_thin_columns ? LaneGemm{m, n, lanes_for(k), lanes, apart, 1, thin,
                                                         kThin, scratch.sums, stride, adds}
                                              : LaneGemm{m, n, lanes_for(k), thin, 1, kThin, lanes,
                                                         apart, scratch.sums, stride, adds});
    }
    if (g.c.column_stride == 1) {
      store_rows(scratch.sums, stride, m, n, g.c.from(row, column));
    } else {
      for_each_element(scratch.sums, stride, g.c.from(row, column), m, n,
                       []<class Element>(float sum, Element& to) { to = narrow<Element>(sum); });
    }
  }
}

inline void multiply_thin(const Gemm& g, int64_t depth, const ThinScratch& scratch) {
  const bool has_thin_columns = g.n <= g.m;
  if ((has_thin_columns ? g.a : g.b).column_stride == 1)
    return multiply_thin(g, has_thin_columns, depth, scratch);
  multiply_thin(
      {g.n, g.m, g.k, g.b.transposed(), g.a.transposed(), g.c.transposed(), g.addend.transposed()},
      !has_thin_columns, depth, scratch);
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(misc-anonymous-namespace-in-header)
