// This matmul kernel packs its operands, and widens bf16 while it does, unless the instruction set
// can multiply bf16.
//
// With a few hundred rows, each element of the weight is used too few times to hide the cost of
// loading it, and BLAS libraries stall while they pack it. Here the inner loop prefetches the block
// that will be packed next, so that the loads overlap the arithmetic.
//
// This file is compiled for AVX2, for AVX-512 and for its bf16, with DEEPSHARD_GEMM naming the
// table. It must not instantiate shared inline functions: the linker could choose those copies for
// the whole binary.
#include <deepshard/kernels/cpu/gemm/thin.h>
#include <deepshard/kernels/cpu/gemm/winograd.h>

// Plain arrays of vectors are what the compiler keeps in registers.
// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics)
namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kCacheLine = 16;  // in lanes
constexpr int64_t kTileRows = kRegisters == 32 ? 8 : 6;
constexpr int64_t kTileVectors = kRegisters == 32 ? 3 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kDepth = 384 * kPerLane;        // in elements
constexpr int64_t kPackedB = int64_t{72} * 1024;  // with its successor, inside the L2 cache
constexpr int64_t kPackedA = int64_t{800} * 1024;
constexpr int64_t kDepthPerPass = 12 * kDepth;
constexpr int64_t kLookAhead = 8;  // steps by which packed data is fetched into L1
// A bf16 result cannot hold its unfinished fp32 sums, so they are kept in the scratch memory.
constexpr int64_t kPartialSums = int64_t{512} * 1024;
constexpr int64_t kSlack = 1024;
constexpr int64_t kPartialSumsAt = kPackedA + kPackedB + 2 * kSlack;
static_assert(kPartialSumsAt + kPartialSums <= kGemmScratch);

/// Walks a block's cache lines in memory order.
class Prefetcher {
 public:
  explicit Prefetcher(const Block& block) : run_(static_cast<const char*>(block.matrix.data)) {
    const Matrix& matrix = block.matrix;
    const bool by_rows = matrix.column_stride == 1;
    const int64_t size = matrix.is_bf16 ? 2 : 4;
    length_ = (by_rows ? block.width : block.depth) * size + kLine - size;
    stride_ = (by_rows ? matrix.row_stride : matrix.column_stride) * size;
    runs_ = by_rows ? block.depth : block.width;
  }

  [[gnu::always_inline]] void step() {
    if (runs_ <= 0) return;
    __builtin_prefetch(run_ + offset_, 0, 2);
    offset_ += kLine;
    if (offset_ >= length_) {
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  static constexpr int64_t kLine = 64;

  const char* run_;
  int64_t length_;
  int64_t stride_;
  int64_t runs_;
  int64_t offset_ = 0;
};

/// Says where the sums of a block go: to[rows x columns] = sums + addend.
struct Target {
  Matrix to;
  Matrix addend;
  int64_t rows;
  int64_t columns;
};

template <int64_t Vectors>
[[gnu::always_inline]] inline void multiply_step(Vector (&sum)[kTileRows][Vectors], const float*& a,
                                                 const float*& b) {
  Vector columns[Vectors];
#pragma GCC unroll 3
  for (int64_t v = 0; v < Vectors; ++v) {
    columns[v] = load(b + v * kLanes);
    if (v * kLanes % kCacheLine == 0)
      __builtin_prefetch(b + kLookAhead * kTileColumns + v * kLanes);
  }
#pragma GCC unroll 8
  for (int64_t r = 0; r < kTileRows; ++r) {
    const Vector row = broadcast(a[r]);
#pragma GCC unroll 3
    for (int64_t v = 0; v < Vectors; ++v) sum[r][v] = multiply_lanes(row, columns[v], sum[r][v]);
  }
  a += kTileRows;
  b += kTileColumns;
}

/// Calls visit(sum, element, count) for each vector of a tile, with its place in `matrix`.
template <int64_t Vectors, class Visit>
[[gnu::always_inline]] inline void for_each_sum(Vector (&sum)[kTileRows][Vectors],
                                                const Matrix& matrix, int64_t rows, int64_t columns,
                                                const Visit& visit) {
  const int64_t stride = matrix.row_stride;
  with_elements(matrix, [&](auto* data) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int64_t r = 0; r < kTileRows; ++r, data += stride) {
      if (r >= rows) break;
#pragma GCC unroll 3
      for (int64_t v = 0; v < Vectors; ++v)
        visit(sum[r][v], data + v * kLanes, v + 1 < Vectors ? kLanes : columns - v * kLanes);
    }
  });
}

template <int64_t Vectors, bool IsWhole>
[[gnu::noinline]] void multiply_tile(const float* a, const float* b, int64_t lanes,
                                     const Target& block, int64_t row, int64_t column,
                                     Prefetcher& upcoming) {
  Vector sum[kTileRows][Vectors];
#pragma GCC unroll 8
  for (auto& sums : sum) {
#pragma GCC unroll 3
    for (auto& value : sums) value = Vector{};
  }
  const Matrix to = block.to.from(row, column);
  const int64_t rows = IsWhole ? kTileRows : block.rows - row;
  const int64_t columns = IsWhole ? kTileColumns : block.columns - column;
  Prefetcher next = upcoming;  // a local copy stays in registers
  const auto four_steps = [&]() __attribute__((always_inline)) {
    next.step();
    multiply_step(sum, a, b);
    __builtin_prefetch(a + 32 * kTileRows);
    multiply_step(sum, a, b);
    multiply_step(sum, a, b);
    __builtin_prefetch(a + 32 * kTileRows);
    multiply_step(sum, a, b);
  };
  int64_t left = lanes;
  if (left >= 4 * kTileRows) {
#pragma GCC unroll 1
    for (int64_t r = 0; r < kTileRows; ++r, left -= 4) {
      for (int64_t j = 0; j < kTileColumns; j += kCacheLine)
        __builtin_prefetch(to.from(r, j).data, 1, 2);
      __builtin_prefetch(to.from(r, kTileColumns - 1).data, 1, 2);
      four_steps();
    }
    for (; left >= 4; left -= 4) four_steps();
    upcoming = next;
  }
  for (; left > 0; --left) multiply_step(sum, a, b);

  if (block.addend.data != nullptr) {
    for_each_sum(sum, block.addend.from(row, column), rows, columns,
                 [](Vector& value, const auto* at, int64_t count) { value += load(at, count); });
  }
  for_each_sum(sum, to, rows, columns,
               [](Vector value, auto* at, int64_t count) { store(at, value, count); });
}

void multiply_packed(const float* a, const float* b, int64_t lanes, const Target& block,
                     Prefetcher next) {
  for (int64_t i = 0; i < block.rows; i += kTileRows) {
    for (int64_t j = 0; j < block.columns; j += kTileColumns) {
      const int64_t columns = block.columns - j;
      auto* const multiply = columns >= kTileColumns && block.rows - i >= kTileRows
                                 ? multiply_tile<kTileVectors, true>
                             : columns > 2 * kLanes ? multiply_tile<kTileVectors, false>
                             : columns > kLanes     ? multiply_tile<2, false>
                                                    : multiply_tile<1, false>;
      multiply(a + i * lanes, b + j * lanes, lanes, block, i, j, next);
    }
  }
}

/// Returns the length of the equal parts, of at most `most`, into which `total` divides.
constexpr int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t limit = most / unit * unit;
  const int64_t parts = (total + limit - 1) / limit;
  return round_up((total + parts - 1) / parts, unit);
}

/// Packs a from depth `begin` to `end`, and multiplies it by b in blocks that are `depth` deep.
void multiply_pass(const Gemm& g, int64_t begin, int64_t end, int64_t depth, float* scratch,
                   bool a_is_packed) {
  float* const packed_a = scratch;
  float* const packed_b = packed_a + kPackedA + kSlack;
  float* const partial_sums = scratch + kPartialSumsAt;
  const auto a_at = [&](int64_t p) {
    return packed_a + lanes_for(p - begin) * round_up(g.m, kTileRows);
  };
  for (int64_t p = begin; p < end && !a_is_packed; p += depth)
    pack<kTileRows>({g.a.transposed().from(p, 0), smaller(depth, end - p), g.m}, a_at(p));
  const int64_t width = even_part(g.n, kPackedB / lanes_for(depth), kTileColumns);
  const auto b_at = [&](int64_t p, int64_t j) -> Block {
    if (j >= g.n) return {g.b, 0, 0};
    return {g.b.from(p, j), smaller(depth, end - p), smaller(width, g.n - j)};
  };
  for (int64_t j = 0; j < g.n; j += width) {
    const Matrix sums = !g.c.is_bf16 ? g.c.from(0, j)
                        : end - begin == g.k
                            ? Matrix{partial_sums, width, 1, false}
                            : Matrix{partial_sums + j, round_up(g.n, kLanes), 1, false};
    for (int64_t p = begin; p < end; p += depth) {
      const Block b = b_at(p, j);
      pack<kTileColumns>(b, packed_b);
      const Target block{p + depth >= g.k ? g.c.from(0, j) : sums,
                         p > 0                      ? sums
                         : g.addend.data != nullptr ? g.addend.from(0, j)
                                                    : Matrix{},
                         g.m, b.width};
      const Block next = p + depth < end ? b_at(p + depth, j) : b_at(begin, j + width);
      multiply_packed(a_at(p), packed_b, lanes_for(b.depth), block, Prefetcher(next));
    }
  }
}

bool multiply(const Gemm& gemm, float* scratch, bool a_is_packed) {
  const int64_t depth = even_part(gemm.k, kDepth, 32);
  if (smaller(gemm.m, gemm.n) <= kThin && lanes_for(gemm.k) * kThin <= kPartialSums) {
    multiply_thin(gemm, depth, {scratch + kPartialSumsAt, scratch, scratch + kPackedA});
    return false;
  }
  // Many rows mean shallower passes, so that b is packed as few times as possible.
  const bool has_partial_sums = gemm.c.is_bf16 && gemm.k > depth;
  const int64_t most_rows =
      smaller(kPackedA / lanes_for(depth),
              has_partial_sums ? kPartialSums / (kPackedB / lanes_for(depth)) : kPackedA);
  const int64_t rows = even_part(gemm.m, most_rows, kTileRows);
  const int64_t per_pass =
      even_part(gemm.k, smaller(kPackedA / rows * kPerLane, kDepthPerPass), depth);
  const bool packs_once = rows >= gemm.m && per_pass >= gemm.k;
  const int64_t columns = has_partial_sums && per_pass < gemm.k
                              ? even_part(gemm.n, kPartialSums / rows, kTileColumns)
                              : gemm.n;
  for (int64_t row = 0; row < gemm.m; row += rows) {
    for (int64_t column = 0; column < gemm.n; column += columns) {
      const Gemm part{smaller(rows, gemm.m - row),
                      smaller(columns, gemm.n - column),
                      gemm.k,
                      gemm.a.from(row, 0),
                      gemm.b.from(0, column),
                      gemm.c.from(row, column),
                      gemm.addend.data != nullptr ? gemm.addend.from(row, column) : Matrix{}};
      for (int64_t p = 0; p < gemm.k; p += per_pass)
        multiply_pass(part, p, smaller(p + per_pass, gemm.k), depth, scratch,
                      packs_once && a_is_packed);
    }
  }
  return packs_once;
}

double run_at_peak() {
  constexpr int64_t kSteps = 400'000;
  constexpr int64_t kSums = kTileRows * kTileVectors;
  Vector sum[kSums] = {};
  for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& value : sum) value = multiply_lanes(Vector{}, Vector{}, value);
  }
  return 2 * kSteps * kSums * kLanes * kPerLane;
}

}  // namespace

const GemmKernels DEEPSHARD_GEMM{kPerLane, multiply,   multiply_lane_matrices,
                                 to_lanes, to_rows,    store_rows,
                                 winograd, run_at_peak};

}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics)
