// This matmul kernel is for few tokens and large weights.
//
// With a few hundred rows, each element of the weight is used too few times to hide the cost of
// loading it, and BLAS libraries stall while they pack it. Here the inner loop prefetches the block
// that will be packed next, so that the loads overlap the arithmetic.
//
// This file is compiled for AVX2, for AVX-512 and for its bf16, with DEEPSHARD_GEMM naming the
// function. It must not instantiate shared inline functions: the linker could choose those copies
// for the whole binary.
#include <deepshard/kernels/cpu/gemm_elements.h>

// Plain arrays of vectors are what the compiler keeps in registers.
// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics)
namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kCacheLine = 16;  // in lanes
constexpr int64_t kPanelRows = 8;
constexpr int64_t kTileRows = kRegisters / 4;
constexpr int64_t kTileColumns = 3 * kLanes;
constexpr int64_t kDepth = 256 * kPerLane;        // in elements
constexpr int64_t kPackedB = int64_t{48} * 1024;  // with its successor, well inside a 1 MB L2 cache
constexpr int64_t kPackedA = int64_t{512} * 1024;
constexpr int64_t kDepthPerPass = 12 * kDepth;
constexpr int64_t kLookAhead = 8;  // steps by which packed data is fetched into L1
static_assert(kPackedA + kPackedB + kLookAhead * kTileColumns <= kGemmScratch);
// A bf16 result cannot hold its unfinished fp32 sums, so they are kept in the scratch memory.
constexpr bool kNarrow = kPerLane > 1;
constexpr int64_t kPartialSums = kBf16GemmScratch - kGemmScratch;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
constexpr int64_t lanes_for(int64_t depth) { return (depth + kPerLane - 1) / kPerLane; }

/// Part of an operand: `width` lines (rows of a, or columns of b) of `depth` elements.
struct Block {
  const Element* data;
  int64_t width;
  int64_t depth;
  int64_t line_stride;
  int64_t depth_stride;
};

// Packing writes panels of `Panel` lines, a line's lane p at p * Panel + line, padded with zeros.

template <int64_t Panel>
void pack_adjacent_lines(const Block& from, float* to) {
  const int64_t lanes = lanes_for(from.depth);
  for (int64_t first = 0; first < lanes; first += 8) {
    const int64_t last = smaller(first + 8, lanes);
    for (int64_t line = 0; line < from.width; line += Panel) {
      for (int64_t p = first; p < last; ++p) {
        const Element* in = from.data + p * kPerLane * from.depth_stride + line;
        float* out = to + line * lanes + p * Panel;
        const auto read = [&](int64_t i, int64_t lines) {
          return load_across(in + i, from.depth_stride, lines, from.depth - p * kPerLane);
        };
        if constexpr (Panel == 8) {
          _mm256_store_ps(out, eight_lanes(read(0, smaller(8, from.width - line)), 0));
        } else {
          for (int64_t i = 0; i < Panel; i += kLanes)
            store(out + i, read(i, from.width - line - i));
        }
      }
    }
  }
}

template <int64_t Panel>
void pack_separate_lines(const Block& from, float* to) {
  const int64_t lanes = lanes_for(from.depth);
  for (int64_t line = 0; line < round_up(from.width, Panel); line += 8) {
    const Element* in = from.data + line * from.line_stride;
    float* out = to + line / Panel * Panel * lanes + line % Panel;
    for (int64_t p = 0; p < lanes; p += kLanes) {
      Vector v[8];
#pragma GCC unroll 8
      for (int64_t i = 0; i < 8; ++i) {
        v[i] = line + i < from.width
                   ? load_along(in + i * from.line_stride + p * kPerLane, from.depth - p * kPerLane)
                   : Vector{};
      }
      transpose_eights(v);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < lanes - p) _mm256_store_ps(out + (p + i) * Panel, eight_lanes(v[i % 8], i / 8));
      }
    }
  }
}

template <int64_t Panel>
void pack(const Block& from, float* to) {
  if (from.line_stride == 1) {
    pack_adjacent_lines<Panel>(from, to);
  } else {
    pack_separate_lines<Panel>(from, to);
  }
}

/// Walks a block's cache lines in memory order.
class Prefetcher {
 public:
  explicit Prefetcher(const Block& block)
      : run_(block.data),
        length_((block.line_stride == 1 ? block.width : block.depth) + kLine - 1),
        stride_(block.line_stride == 1 ? block.depth_stride : block.line_stride),
        runs_(block.line_stride == 1 ? block.depth : block.width) {}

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
  static constexpr int64_t kLine = kCacheLine * kPerLane;

  const Element* run_;
  int64_t length_;
  int64_t stride_;
  int64_t runs_;
  int64_t offset_ = 0;
};

struct Tile {
  Element* c;
  int64_t stride;
  int64_t rows;
  int64_t columns;
  const Element* addend;  // null, c itself, or a bias with an `addend_stride` of 0
  int64_t addend_stride;
  // The remaining fields are for a bf16 result.
  float* partial;  // in whole vectors
  int64_t partial_stride;
  bool is_first;
  bool is_last;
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
  a += kPanelRows;
  b += kTileColumns;
}

template <int64_t Vectors>
[[gnu::noinline]] void multiply_tile(const float* a, const float* b, int64_t lanes,
                                     const Tile& tile, Prefetcher& upcoming) {
  Vector sum[kTileRows][Vectors];
#pragma GCC unroll 8
  for (auto& row : sum) {
#pragma GCC unroll 3
    for (auto& value : row) value = Vector{};
  }
  Prefetcher next = upcoming;  // a local copy stays in registers
  Prefetcher output({tile.c, tile.columns, tile.rows, 1, tile.stride});
  int64_t left = lanes;
  for (; left >= 4; left -= 4) {
    next.step();
    multiply_step(sum, a, b);
    __builtin_prefetch(a + 32 * kPanelRows);
    multiply_step(sum, a, b);
    output.step();
    multiply_step(sum, a, b);
    __builtin_prefetch(a + 32 * kPanelRows);
    multiply_step(sum, a, b);
  }
  for (; left > 0; --left) multiply_step(sum, a, b);
  upcoming = next;

  const Tile out = tile;  // so that the stores below cannot alias it
  const int64_t last = out.columns - (Vectors - 1) * kLanes;
#pragma GCC unroll 8
  for (int64_t r = 0; r < kTileRows; ++r) {
    if (r >= out.rows) break;
#pragma GCC unroll 3
    for (int64_t v = 0; v < Vectors; ++v) {
      Vector value = sum[r][v];
      if constexpr (kNarrow) {
        float* partial = out.partial + r * out.partial_stride + v * kLanes;
        if (!out.is_first) value += load(partial);
        if (!out.is_last) {
          store(partial, value);
          continue;
        }
      }
      const int64_t count = v + 1 < Vectors ? kLanes : last;
      if (out.addend != nullptr)
        value += load_results(out.addend + r * out.addend_stride + v * kLanes, count);
      store_results(out.c + r * out.stride + v * kLanes, value, count);
    }
  }
}

void multiply_packed(const float* a, const float* b, int64_t lanes, const Tile& block,
                     Prefetcher next) {
  for (int64_t i = 0; i < block.rows; i += kTileRows) {
    for (int64_t j = 0; j < block.columns; j += kTileColumns) {
      Tile tile = block;
      tile.c += i * block.stride + j;
      tile.rows = smaller(kTileRows, block.rows - i);
      tile.columns = smaller(kTileColumns, block.columns - j);
      if (block.addend != nullptr) tile.addend += i * block.addend_stride + j;
      if constexpr (kNarrow) tile.partial += i * block.partial_stride + j;
      auto* const multiply = tile.columns > 2 * kLanes ? multiply_tile<3>
                             : tile.columns > kLanes   ? multiply_tile<2>
                                                       : multiply_tile<1>;
      multiply(a + i / kPanelRows * kPanelRows * lanes + i % kPanelRows, b + j * lanes, lanes, tile,
               next);
    }
  }
}

/// Packs a from depth `begin` to `end`, and multiplies it by b.
void multiply_pass(const GemmOf<Element>& g, int64_t begin, int64_t end, float* scratch) {
  float* const packed_a = scratch;
  float* const packed_b = scratch + kPackedA;
  const auto a_at = [&](int64_t p) {
    return packed_a + lanes_for(p - begin) * round_up(g.m, kPanelRows);
  };
  for (int64_t p = begin; p < end; p += kDepth) {
    pack<kPanelRows>({g.a.data + p * g.a.column_stride, g.m, smaller(kDepth, end - p),
                      g.a.row_stride, g.a.column_stride},
                     a_at(p));
  }
  const int64_t width =
      kPackedB / lanes_for(smaller(kDepth, end - begin)) / kTileColumns * kTileColumns;
  const auto b_at = [&](int64_t p, int64_t j) -> Block {
    if (j >= g.n) return {g.b.data, 0, 0, 1, 1};
    return {g.b.data + p * g.b.row_stride + j * g.b.column_stride, smaller(width, g.n - j),
            smaller(kDepth, end - p), g.b.column_stride, g.b.row_stride};
  };
  for (int64_t j = 0; j < g.n; j += width) {
    for (int64_t p = begin; p < end; p += kDepth) {
      const Block b = b_at(p, j);
      pack<kTileColumns>(b, packed_b);
      Tile block{g.c + j, g.c_stride, g.m, b.width, nullptr,
                 0,       nullptr,    0,   p == 0,  p + kDepth >= g.k};
      if constexpr (kNarrow) {
        const bool is_only_pass = end - begin == g.k;
        block.partial = scratch + kGemmScratch + (is_only_pass ? 0 : j);
        block.partial_stride = g.k <= kDepth ? 0 : is_only_pass ? width : round_up(g.n, kLanes);
      }
      if (g.accumulate || (p > 0 && !kNarrow)) {
        block.addend = block.c;
        block.addend_stride = block.stride;
      } else if (g.bias != nullptr) {
        block.addend = g.bias + j;
      }
      const Block next = p + kDepth < end ? b_at(p + kDepth, j) : b_at(begin, j + width);
      multiply_packed(a_at(p), packed_b, lanes_for(b.depth), block, Prefetcher(next));
    }
  }
}

}  // namespace

void DEEPSHARD_GEMM(const GemmOf<Element>& gemm, float* scratch) {
  // Many rows mean shallower passes, so that b is packed as few times as possible.
  const int64_t most_rows = kNarrow && gemm.k > kDepth ? smaller(gemm.m, 512) : gemm.m;
  const int64_t fitting = kPackedA * kPerLane / round_up(most_rows, kPanelRows) / kDepth * kDepth;
  const int64_t depth =
      smaller(gemm.k, fitting < kDepth ? kDepth : smaller(fitting, kDepthPerPass));
  const int64_t rows = smaller(most_rows, kPackedA / lanes_for(depth) / kPanelRows * kPanelRows);
  const int64_t columns =
      kNarrow && depth < gemm.k ? kPartialSums / rows / kTileColumns * kTileColumns : gemm.n;
  for (int64_t row = 0; row < gemm.m; row += rows) {
    for (int64_t column = 0; column < gemm.n; column += columns) {
      GemmOf<Element> part = gemm;
      part.m = smaller(rows, gemm.m - row);
      part.n = smaller(columns, gemm.n - column);
      part.a.data += row * gemm.a.row_stride;
      part.b.data += column * gemm.b.column_stride;
      part.c += row * gemm.c_stride + column;
      if (part.bias != nullptr) part.bias += column;
      for (int64_t p = 0; p < gemm.k; p += depth)
        multiply_pass(part, p, smaller(p + depth, gemm.k), scratch);
    }
  }
}

}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics)
