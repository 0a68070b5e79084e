#pragma once

#include <deepshard/kernels/elements.h>

#include <cstdint>

namespace deepshard::kernels::cpu {

/// A matrix of fp32 or bf16 elements. One of the two strides is 1.
struct Matrix {
  void* data;
  int64_t row_stride;
  int64_t column_stride;
  bool is_bf16;

  /// Returns the part of the matrix that starts at this element.
  DEEPSHARD_ELEMENTWISE Matrix from(int64_t row, int64_t column) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return {static_cast<char*>(data) + offset * (is_bf16 ? 2 : 4), row_stride, column_stride,
            is_bf16};
  }
  DEEPSHARD_ELEMENTWISE Matrix transposed() const {
    return {data, column_stride, row_stride, is_bf16};
  }
};

/// c[m x n] = a[m x k] * b[k x n] + addend. Sums are in fp32, and a bf16 result is rounded once.
struct Gemm {
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix a;
  Matrix b;
  Matrix c;         ///< its column stride is 1
  Matrix addend{};  ///< null, `c`, a matrix like it, or a bias with a row stride of 0
};

/// A matmul of operands that are in the cache, and need no packing. They consist of 32-bit lanes. A
/// lane holds one fp32, or two bf16 that follow each other along k.
struct LaneGemm {
  int64_t m;
  int64_t n;  ///< the rows of `b` and `c` are padded to a multiple of kLanePadding
  int64_t lanes;
  const float* a;
  int64_t a_row_stride;
  int64_t a_lane_stride;
  const float* b;
  int64_t b_lane_stride;
  float* c;
  int64_t c_stride;
  bool accumulate;
  /// If these are not null, they replace the strides of `a`: the lane p of row r is at
  /// a[a_row_offsets[r] + a_lane_offsets[p]].
  const int32_t* a_row_offsets = nullptr;
  const int32_t* a_lane_offsets = nullptr;
};

inline constexpr int64_t kLanePadding = 16;

/// Small squares of pixels, one after another. A pixel is a run of adjacent channels.
struct Squares {
  float* data;
  int64_t square_stride;
  int64_t row_stride;
  int64_t column_stride;
};

/// The transforms of Winograd's convolution. The last two are the transposes of the two before.
enum class Winograd { input, filter, output, filter_gradient, output_gradient };

/// `multiply` needs this many floats of 64-byte aligned scratch memory.
inline constexpr int64_t kGemmScratch = int64_t{1400} * 1024;

/// The matmul kernels of one instruction set. They run on the calling thread.
struct GemmKernels {
  /// It is 1 if the kernels multiply in fp32, and 2 if they round their operands to bf16.
  int64_t elements_per_lane;
  /// An element's value does not depend on m, n or the vector width, so callers may split the work
  /// among any number of threads. Returns whether all of `a` is left packed in the scratch memory.
  /// If so, the next call may have the same `a`, and say so with `a_is_packed`.
  bool (*multiply)(const Gemm& gemm, float* scratch, bool a_is_packed);
  void (*multiply_lanes)(const LaneGemm& gemm);
  /// Converts from[k x n] to lanes, with the rows `stride` apart and padded with zeros.
  void (*to_lanes)(const Matrix& from, int64_t k, int64_t n, float* to, int64_t stride);
  /// Converts from[m x k], whose column stride is 1, to rows of lanes that are `stride` apart.
  void (*to_rows)(const Matrix& from, int64_t m, int64_t k, float* to, int64_t stride);
  /// Writes from[m x n], whose rows are `stride` apart, to a matrix whose column stride is 1.
  void (*store)(const float* from, int64_t stride, int64_t m, int64_t n, const Matrix& to);
  /// Transforms `count` squares. `channels` is a multiple of kLanePadding.
  void (*winograd)(Winograd transform, const Squares& from, const Squares& to, int64_t count,
                   int64_t channels);
  /// Runs only the multiplying instruction, for about a millisecond. Returns the FLOPs.
  double (*run_at_peak)();
};

// gemm.cpp is compiled once for each of these.
extern const GemmKernels kGemmAvx2;
extern const GemmKernels kGemmAvx512;
extern const GemmKernels kGemmAvx512Bf16;

}  // namespace deepshard::kernels::cpu
