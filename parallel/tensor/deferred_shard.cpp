#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <deepshard/parallel/tensor/deferred_shard.h>

namespace deepshard::parallel {
namespace {

/// Returns these rows of one part.
at::Tensor rows_of_shard(const zero::DeferredValues& matrix, ShardSpec spec, int64_t part,
                         int64_t parts, Range rows, at::ScalarType type) {
  const int64_t columns = spec.sizes[1];
  if (spec.split.dim == 1) {
    spec.sizes[0] = rows.size();
    const at::Tensor whole = at::empty(spec.sizes, type);
    matrix.write(whole.view(-1), {rows.begin * columns, rows.end * columns});
    return spec.cut(whole, part, parts);
  }
  // The rows are numbered from 1, so that 0 stands for padding.
  spec.sizes.pop_back();
  const at::Tensor numbers = spec.cut(at::arange(1, spec.sizes[0] + 1, at::kLong), part, parts);
  const auto* const origin = numbers.const_data_ptr<int64_t>() + rows.begin;
  const at::Tensor result = at::zeros({rows.size(), columns}, type);
  for (int64_t first = 0, end = 0; first < rows.size(); first = end) {
    end = first + 1;
    if (origin[first] == 0) continue;
    while (end < rows.size() && origin[end] == origin[end - 1] + 1) ++end;
    matrix.write(result.slice(0, first, end).view(-1),
                 {(origin[first] - 1) * columns, origin[end - 1] * columns});
  }
  return result;
}

}  // namespace

bool can_defer(const ShardSpec& spec) {
  return spec.sizes.size() == 2 ||
         (spec.split.dim == 0 && spec.piece_lengths().size() == 1 && !spec.split.pad);
}

zero::DeferredValues deferred_shard(zero::DeferredValues matrix, const ShardSpec& spec,
                                    int64_t part, int64_t parts) {
  if (parts == 1) return matrix;
  const uint64_t identity = matrix.identity;
  if (spec.sizes.size() != 2) {
    const int64_t first = part * c10::multiply_integers(spec.shard_sizes(parts));
    return {identity, [first, write = std::move(matrix.write)](const at::Tensor& out, Range range) {
              write(out, {first + range.begin, first + range.end});
            }};
  }
  return {identity, [=, matrix = std::move(matrix)](const at::Tensor& out, Range range) {
            const int64_t width = spec.shard_sizes(parts)[1];
            const Range rows{range.begin / width, (range.end + width - 1) / width};
            out.copy_(rows_of_shard(matrix, spec, part, parts, rows, out.scalar_type())
                          .view(-1)
                          .narrow(0, range.begin % width, range.size()));
          }};
}

}  // namespace deepshard::parallel
