#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <deepshard/common/hash.h>
#include <deepshard/models/random_matrix.h>
#include <deepshard/zero/params/layout.h>
#include <deepshard/zero/params/sharded_init.h>

namespace deepshard::models {
namespace {

constexpr int64_t kLargestDrawnAtOnce = int64_t{1} << 20;
// A larger matrix is drawn in blocks of this many elements, each from a generator of its own.
constexpr int64_t kDrawnBlock = int64_t{1} << 16;

void draw_range(const at::Tensor& out, Range range, uint64_t seed, double deviation) {
  const at::Tensor drawn = at::empty({kDrawnBlock}, at::kFloat);
  for (int64_t block = range.begin / kDrawnBlock; block * kDrawnBlock < range.end; ++block) {
    drawn.normal_(0, deviation, at::detail::createCPUGenerator(mix(seed, block)));
    const Range whole{block * kDrawnBlock, (block + 1) * kDrawnBlock};
    const Range to = zero::clip(whole, range);
    out.slice(0, to.begin, to.end)
        .copy_(drawn.narrow(0, zero::clip(range, whole).begin, to.size()));
  }
}

}  // namespace

at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation, int64_t zero_row) {
  at::Tensor matrix = at::empty({rows, columns}, at::kFloat);
  if (deviation == 0) {
    zero::ShardedInit::set_values(matrix, {0, [](const at::Tensor& out, Range) { out.zero_(); }});
  } else if (matrix.numel() <= kLargestDrawnAtOnce) {
    matrix.normal_(0, deviation);
    if (zero_row >= 0) matrix[zero_row].zero_();
  } else {
    const uint64_t seed = at::randint(INT64_MAX, {}, at::kLong).item<int64_t>();
    zero::ShardedInit::set_values(
        matrix, {seed, [=](const at::Tensor& out, Range range) {
                   draw_range(out, range, seed, deviation);
                   const Range zeros =
                       zero::clip({zero_row * columns, (zero_row + 1) * columns}, range);
                   out.slice(0, zeros.begin, zeros.end).zero_();
                 }});
  }
  return matrix;
}

}  // namespace deepshard::models
