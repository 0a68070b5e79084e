#include <deepshard/kernels/cpu/attention_scores.h>
#include <deepshard/kernels/cpu/layers.h>
#include <deepshard/kernels/cpu/parallel.h>

#include <algorithm>
#include <cmath>

namespace deepshard::kernels::cpu {

std::vector<AttentionHead> AttentionHead::all_of(const Attention& call) {
  const int64_t heads = call.queries.size(1);
  std::vector<AttentionHead> all;
  const auto add = [&](int64_t sample, int64_t first, int64_t queries, int64_t keys) {
    for (int64_t head = 0; head < heads; ++head)
      all.push_back({sample, head, heads, first, queries, keys});
  };
  int64_t first = 0;
  for (const int64_t length : call.lengths)
    add(0, std::exchange(first, first + length), length, length);
  for (int64_t sample = 0; call.lengths.empty() && sample < call.queries.size(0); ++sample)
    add(sample, 0, call.queries.size(2), call.keys.size(2));
  return all;
}

Matrix AttentionHead::rows_of(const at::Tensor& tensor) const {
  const int64_t offset = sample * tensor.stride(0) +
                         head * tensor.size(1) / heads * tensor.stride(1) +
                         first_token * tensor.stride(2);
  const Matrix all{const_cast<void*>(tensor.const_data_ptr()), tensor.stride(2), 1,
                   tensor.scalar_type() == at::kBFloat16};
  return all.from(0, offset);
}

ScoreMasker::ScoreMasker(const Attention& call) : call_(call) {
  const at::Tensor& mask = call.mask;
  if (!mask.defined()) return;
  // A row that is broadcast is read once.
  std::array<int64_t, 3> sizes{};
  int64_t rows = 1;
  for (const int dim : {2, 1, 0}) {
    sizes[dim] = mask.stride(dim) == 0 ? 1 : mask.size(dim);
    mask_steps_[dim] = sizes[dim] == 1 ? 0 : rows;
    rows *= sizes[dim];
  }
  mask_rows_.resize(rows);
  with_row_kernels(mask, [&]<class Element>(const auto&, Element) {
    const auto* values = static_cast<const Element*>(mask.const_data_ptr());
    const auto hidden = narrow<Element>(-INFINITY);
    parallel_parts(rows, rows_per_task(mask.size(3)), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Element* row = values + index / sizes[2] / sizes[1] * mask.stride(0) +
                             index / sizes[2] % sizes[1] * mask.stride(1) +
                             index % sizes[2] * mask.stride(2);
        Range keys{0, mask.size(3)};
        while (keys.begin < keys.end && row[keys.begin] == hidden) ++keys.begin;
        while (keys.begin < keys.end && row[keys.end - 1] == hidden) --keys.end;
        mask_rows_[index] = {keys, std::any_of(row + keys.begin, row + keys.end,
                                               [](Element value) { return value != 0; })};
      }
    });
  });
}

ScoreMasker::Row ScoreMasker::row_of(const AttentionHead& head, int64_t query) const {
  Row row = mask_rows_.empty() ? Row{{0, head.keys}, false}
                               : mask_rows_[head.sample * mask_steps_[0] +
                                            head.head * mask_steps_[1] + query * mask_steps_[2]];
  if (call_.causal) row.keys.end = std::min(row.keys.end, query + 1);
  if (call_.window > 0) row.keys.begin = std::max(row.keys.begin, query + 1 - call_.window);
  return row;
}

Range ScoreMasker::keys_seen_by(const AttentionHead& head, Range queries) const {
  Range all{head.keys, 0};
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    if (const Range keys = row_of(head, query).keys; keys.begin < keys.end)
      all = {std::min(all.begin, keys.begin), std::max(all.end, keys.end)};
  }
  if (all.end == 0) all = {0, 1};
  return {all.begin / kLanePadding * kLanePadding,
          (all.end + kLanePadding - 1) / kLanePadding * kLanePadding};
}

float ScoreMasker::apply(const AttentionHead& head, int64_t query, Range keys, float* products,
                         float* slopes) const {
  const Row row = row_of(head, query);
  const int64_t count = keys.end - keys.begin;
  const int64_t first = std::clamp<int64_t>(row.keys.begin - keys.begin, 0, count);
  const int64_t last = std::clamp(row.keys.end - keys.begin, first, count);
  auto scale = static_cast<float>(call_.scale);
  if (call_.cap > 0)
    row_kernels().soft_cap(products, std::exchange(scale, 1), static_cast<float>(call_.cap), slopes,
                           count);
  if (row.is_masked) {
    const void* mask = head.rows_of(call_.mask).from(query, keys.begin + first).data;
    with_row_kernels(call_.mask, [&]<class Element>(const auto& rows, Element) {
      rows.add_mask(products + first, std::exchange(scale, 1), static_cast<const Element*>(mask),
                    last - first);
    });
  }
  std::fill(products, products + first, -INFINITY);
  std::fill(products + last, products + count, -INFINITY);
  return scale;
}

}  // namespace deepshard::kernels::cpu
