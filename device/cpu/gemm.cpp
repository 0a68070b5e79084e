// A matrix product for few tokens and large weights.
//
// With a few hundred rows, each weight is used too few times to pay for its trip from memory, and
// BLAS libraries stall while they pack it. Here the inner loop prefetches the block that will be
// packed next, so that the trip overlaps the arithmetic.
//
// This file is compiled for AVX2 and for AVX-512, with DEEPSHARD_GEMM naming the function. It must
// not instantiate shared inline functions: the linker could choose those copies for the whole
// program.
#include <deepshard/device/cpu/gemm.h>
#include <deepshard/device/cpu/vectors.h>

// Plain arrays of vectors are what the compiler keeps in registers.
// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics)
namespace deepshard::device::cpu {
namespace {

constexpr int64_t kCacheLine = 16;  // in floats
constexpr int64_t kPanelRows = 8;
constexpr int64_t kTileRows = kRegisters / 4;
constexpr int64_t kTileColumns = 3 * kLanes;
constexpr int64_t kDepth = 256;
constexpr int64_t kPackedB = int64_t{48} * 1024;  // with its successor, well inside a 1 MB L2 cache
constexpr int64_t kPackedA = int64_t{512} * 1024;
constexpr int64_t kDepthPerPass = 12 * kDepth;
constexpr int64_t kLookAhead = 8;  // steps by which packed data is fetched into L1
static_assert(kPackedA + kPackedB + kLookAhead * kTileColumns <= kGemmScratch);

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

/// Part of an operand: `width` lines (rows of a, or columns of b) of `depth` elements.
struct Block {
  const float* data;
  int64_t width;
  int64_t depth;
  int64_t line_stride;
  int64_t depth_stride;
};

// Packing writes panels of `Panel` lines, element (line, p) at p * Panel + line, padded with zeros.

template <int64_t Panel>
void pack_adjacent_lines(const Block& from, float* to) {
  for (int64_t first = 0; first < from.depth; first += 8) {
    const int64_t last = smaller(first + 8, from.depth);
    for (int64_t line = 0; line < from.width; line += Panel) {
      for (int64_t p = first; p < last; ++p) {
        const float* in = from.data + p * from.depth_stride + line;
        float* out = to + line * from.depth + p * Panel;
        if constexpr (Panel == 8) {
          _mm256_store_ps(out,
                          eight_lanes(load(in, first_lanes(smaller(8, from.width - line))), 0));
        } else {
          for (int64_t i = 0; i < Panel; i += kLanes) {
            store(out + i, load(in + i, first_lanes(from.width - line - i)));
          }
        }
      }
    }
  }
}

template <int64_t Panel>
void pack_separate_lines(const Block& from, float* to) {
  for (int64_t line = 0; line < round_up(from.width, Panel); line += 8) {
    const float* in = from.data + line * from.line_stride;
    float* out = to + line / Panel * Panel * from.depth + line % Panel;
    for (int64_t p = 0; p < from.depth; p += kLanes) {
      const int64_t left = from.depth - p;
      const auto mask = first_lanes(left);
      Vector v[8];
#pragma GCC unroll 8
      for (int64_t i = 0; i < 8; ++i) {
        v[i] = line + i < from.width ? load(in + i * from.line_stride + p, mask) : Vector{};
      }
      transpose_eights(v);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < left) _mm256_store_ps(out + (p + i) * Panel, eight_lanes(v[i % 8], i / 8));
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
        length_((block.line_stride == 1 ? block.width : block.depth) + kCacheLine - 1),
        stride_(block.line_stride == 1 ? block.depth_stride : block.line_stride),
        runs_(block.line_stride == 1 ? block.depth : block.width) {}

  [[gnu::always_inline]] void step() {
    if (runs_ <= 0) return;
    __builtin_prefetch(run_ + offset_, 0, 2);
    offset_ += kCacheLine;
    if (offset_ >= length_) {
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  const float* run_;
  int64_t length_;
  int64_t stride_;
  int64_t runs_;
  int64_t offset_ = 0;
};

struct Tile {
  float* c;
  int64_t stride;
  int64_t rows;
  int64_t columns;
  const float* addend;  // null, c itself, or a bias with an `addend_stride` of 0
  int64_t addend_stride;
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
    for (int64_t v = 0; v < Vectors; ++v) sum[r][v] = multiply_add(row, columns[v], sum[r][v]);
  }
  a += kPanelRows;
  b += kTileColumns;
}

template <int64_t Vectors>
[[gnu::noinline]] void multiply_tile(const float* a, const float* b, int64_t depth,
                                     const Tile& tile, Prefetcher& upcoming) {
  Vector sum[kTileRows][Vectors];
#pragma GCC unroll 8
  for (auto& row : sum) {
#pragma GCC unroll 3
    for (auto& value : row) value = Vector{};
  }
  Prefetcher next = upcoming;  // a local copy stays in registers
  Prefetcher output({tile.c, tile.columns, tile.rows, 1, tile.stride});
  int64_t left = depth;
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
      // Masked stores are slow on AMD's AVX2.
      const bool whole = v + 1 < Vectors || last == kLanes;
      Vector value = sum[r][v];
      if (out.addend != nullptr) {
        const float* from = out.addend + r * out.addend_stride + v * kLanes;
        value += whole ? load(from) : load(from, first_lanes(last));
      }
      float* to = out.c + r * out.stride + v * kLanes;
      whole ? store(to, value) : store(to, value, first_lanes(last));
    }
  }
}

void multiply_packed(const float* a, const float* b, int64_t depth, const Tile& block,
                     Prefetcher next) {
  for (int64_t i = 0; i < block.rows; i += kTileRows) {
    for (int64_t j = 0; j < block.columns; j += kTileColumns) {
      // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): only the addend may be null
      const Tile tile{block.c + i * block.stride + j,
                      block.stride,
                      smaller(kTileRows, block.rows - i),
                      smaller(kTileColumns, block.columns - j),
                      block.addend ? block.addend + i * block.addend_stride + j : nullptr,
                      block.addend_stride};
      auto* const multiply = tile.columns > 2 * kLanes ? multiply_tile<3>
                             : tile.columns > kLanes   ? multiply_tile<2>
                                                       : multiply_tile<1>;
      multiply(a + i / kPanelRows * kPanelRows * depth + i % kPanelRows, b + j * depth, depth, tile,
               next);
    }
  }
}

/// Packs rows [row, row + rows) of a, from depth `begin` to `end`, and multiplies them by b.
void multiply_pass(const Gemm& g, int64_t row, int64_t rows, int64_t begin, int64_t end,
                   float* scratch) {
  float* const packed_a = scratch;
  float* const packed_b = scratch + kPackedA;
  const auto a_at = [&](int64_t p) { return packed_a + (p - begin) * round_up(rows, kPanelRows); };
  for (int64_t p = begin; p < end; p += kDepth) {
    pack<kPanelRows>({g.a.data + row * g.a.row_stride + p * g.a.column_stride, rows,
                      smaller(kDepth, end - p), g.a.row_stride, g.a.column_stride},
                     a_at(p));
  }
  const int64_t width = kPackedB / smaller(kDepth, end - begin) / kTileColumns * kTileColumns;
  const auto b_at = [&](int64_t p, int64_t j) -> Block {
    if (j >= g.n) return {g.b.data, 0, 0, 1, 1};
    return {g.b.data + p * g.b.row_stride + j * g.b.column_stride, smaller(width, g.n - j),
            smaller(kDepth, end - p), g.b.column_stride, g.b.row_stride};
  };
  for (int64_t j = 0; j < g.n; j += width) {
    for (int64_t p = begin; p < end; p += kDepth) {
      const Block b = b_at(p, j);
      pack<kTileColumns>(b, packed_b);
      Tile block{g.c + row * g.c_stride + j, g.c_stride, rows, b.width, nullptr, 0};
      if (p > 0 || g.accumulate) {
        block.addend = block.c;
        block.addend_stride = block.stride;
      } else if (g.bias != nullptr) {
        block.addend = g.bias + j;
      }
      const Block next = p + kDepth < end ? b_at(p + kDepth, j) : b_at(begin, j + width);
      multiply_packed(a_at(p), packed_b, b.depth, block, Prefetcher(next));
    }
  }
}

}  // namespace

void DEEPSHARD_GEMM(const Gemm& gemm, float* scratch) {
  // Many rows mean shallower passes, so that b is packed as few times as possible.
  const int64_t fitting = kPackedA / round_up(gemm.m, kPanelRows) / kDepth * kDepth;
  const int64_t depth =
      smaller(gemm.k, fitting < kDepth ? kDepth : smaller(fitting, kDepthPerPass));
  const int64_t rows = kPackedA / depth / kPanelRows * kPanelRows;
  for (int64_t row = 0; row < gemm.m; row += rows) {
    for (int64_t p = 0; p < gemm.k; p += depth) {
      multiply_pass(gemm, row, smaller(rows, gemm.m - row), p, smaller(p + depth, gemm.k), scratch);
    }
  }
}

}  // namespace deepshard::device::cpu
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics)
