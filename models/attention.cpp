#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/kernels/fused_attention.h>
#include <deepshard/kernels/gpu/varlen_attention.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/models/attention.h>
#include <deepshard/parallel/sequence/attention.h>
#include <deepshard/parallel/tensor/random.h>
#include <deepshard/torch_ext/reference_pass.h>
#include <fmt/ranges.h>

namespace deepshard::models {
namespace {

at::Tensor on_device(const std::vector<int64_t>& numbers, at::Device where) {
  return device::move_to(at::tensor(numbers), where, at::kLong);
}

at::Tensor repeat_heads(const at::Tensor& heads, int64_t count) {
  return heads.unsqueeze(2).expand({-1, -1, count / heads.size(1), -1, -1}).flatten(1, 2);
}

/// Returns which keys each query sees.
at::Tensor causal_mask(int64_t length, int64_t window, at::Device where) {
  const at::Tensor mask = at::ones({length, length}, at::device(where).dtype(at::kBool)).tril();
  return window > 0 ? mask.triu(1 - window) : mask;
}

/// Attends within each row, and returns [rows, length, heads, size]. A single query sees all keys.
at::Tensor attend_rows(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                       const AttentionOptions& options) {
  const int64_t length = queries.size(2);
  const bool is_causal = length == keys.size(2);
  if (options.cap > 0) {  // none of LibTorch's fused kernels has the cap
    at::Tensor scores =
        kernels::soft_cap(queries.matmul(keys.transpose(2, 3)) * options.scale, options.cap);
    if (is_causal)
      scores = scores.masked_fill(
          causal_mask(length, options.window, queries.device()).logical_not(), -INFINITY);
    const at::Tensor weights = scores.softmax(-1, at::kFloat).to(values.dtype());
    return at::dropout(weights, options.dropout, true).matmul(values).transpose(1, 2);
  }
  std::optional<at::Tensor> mask;
  if (options.window > 0 && options.window < length)
    mask = causal_mask(length, options.window, queries.device());
  return at::scaled_dot_product_attention(queries, keys, values, mask, options.dropout,
                                          is_causal && !mask, options.scale,
                                          keys.size(1) != queries.size(1))
      .transpose(1, 2);
}

/// On a GPU, the only fused kernel that takes fp32 or a mask does not take grouped queries, and the
/// fallback materializes the full attention matrix.
bool needs_all_key_heads(const at::Tensor& queries, const AttentionOptions& options) {
  const bool is_fp32 = queries.scalar_type() == at::kFloat &&
                       !at::autocast::is_autocast_enabled(queries.device().type());
  const bool is_masked = options.window > 0 && options.window < queries.size(2);
  return options.cap > 0 || (!queries.is_cpu() && (is_fp32 || is_masked));
}

at::Tensor attend_examples(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                           const ExampleLayout& layout, const AttentionOptions& options,
                           bool has_cache) {
  const std::array shape{layout.rows * layout.length, queries.size(1) * queries.size(3)};
  if (!has_cache) {
    const kernels::cpu::Attention call{
        .queries = queries,
        .keys = keys,
        .values = values,
        .mask = {},
        .lengths = layout.is_packed() ? at::IntArrayRef(layout.lengths) : at::IntArrayRef(),
        .causal = true,
        .window = options.window < layout.length ? options.window : 0,
        .scale = options.scale,
        .cap = options.cap,
        .dropout = options.dropout};
    if (kernels::fits_fused_attention(call))
      return kernels::fused_attention(call).transpose(1, 2).reshape(shape);
    if (kernels::gpu::fits_varlen_attention(call))
      return kernels::gpu::varlen_attention(call).reshape(shape);
  }
  if (keys.size(1) != queries.size(1) && needs_all_key_heads(queries, options)) {
    keys = repeat_heads(keys, queries.size(1));
    values = repeat_heads(values, queries.size(1));
  }
  if (!layout.is_packed()) return attend_rows(queries, keys, values, options).reshape(shape);

  // One call for each example computes only the blocks on the diagonal, and needs no mask.
  const auto examples = [&](const at::Tensor& all) {
    return all.split_with_sizes(layout.lengths, 2);
  };
  std::vector<at::Tensor> results = examples(queries);
  const std::vector<at::Tensor> own_keys = examples(keys);
  const std::vector<at::Tensor> own_values = examples(values);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = attend_rows(results[i], own_keys[i], own_values[i], options);
  return at::cat(results, 1).reshape(shape);
}

/// Takes a tensor that broadcasts to [rows, length].
at::Tensor own_part(const ExampleLayout& layout, const at::Tensor& by_token) {
  return layout.split.is_split()
             ? layout.split.local(by_token.expand({layout.rows, layout.length}), 0)
             : by_token;
}

at::Tensor attend_split(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                        const ExampleLayout& layout, const AttentionOptions& options) {
  const TokenSplit& split = layout.split;
  const int64_t padding = split.padded() - split.tokens;
  const auto as_rows = [&](const at::Tensor& heads) {
    const at::Tensor row = heads.squeeze(0);
    return (padding == 0 ? row : row.narrow(0, 0, split.tokens))
        .unflatten(0, {layout.rows, layout.length})
        .transpose(1, 2);
  };
  const auto attend_all = [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
    const at::Tensor rows = attend(as_rows(q), as_rows(k), as_rows(v),
                                   {layout.rows, layout.length, layout.lengths}, options, nullptr);
    return (padding == 0 ? rows : at::constant_pad_nd(rows, {0, 0, 0, padding})).view(q.sizes());
  };
  return parallel::ulysses_attention(queries.transpose(1, 2), keys.transpose(1, 2),
                                     values.transpose(1, 2), split.sequence, attend_all)
      .flatten(2)
      .squeeze(0);
}

}  // namespace

ExampleLayout ExampleLayout::of(const at::Tensor& ids, const at::Tensor& given, int64_t before,
                                int64_t positions) {
  if (ids.dim() != 2) fail("token ids must be [samples, length], not of {} dimensions", ids.dim());
  ExampleLayout layout{ids.size(0), ids.size(1), {}, before};
  if (given.defined()) {
    const at::Tensor numbers = given.to(at::kCPU, at::kLong).contiguous();
    const std::span all(numbers.const_data_ptr<int64_t>(), numbers.numel());
    layout.lengths.assign(all.begin(), all.end());
    const auto is_inside = [&](int64_t length) { return length > 0 && length <= layout.length; };
    if (!std::ranges::all_of(all, is_inside) ||
        (layout.is_packed() ? c10::sum_integers(layout.lengths) != layout.length
                            : std::ssize(all) != layout.rows))
      fail(
          "the lengths [{}] neither fill one row of {} tokens, nor are they one for each of {} "
          "rows",
          fmt::join(all, ", "), layout.length, layout.rows);
  }
  const int64_t longest =
      before + (layout.is_packed() ? std::ranges::max(layout.lengths) : layout.length);
  if (longest > positions)
    fail("{} tokens do not fit the model's {} positions", longest, positions);
  return layout;
}

at::Tensor ExampleLayout::positions(at::Device where) const {
  if (!is_packed())
    return own_part(
        *this,
        at::arange(before, before + length, at::device(where).dtype(at::kLong)).unsqueeze(0));
  std::vector<int64_t> all;
  for (const int64_t count : lengths) {
    for (int64_t position = 0; position < count; ++position) all.push_back(position);
  }
  return own_part(*this, on_device(all, where).unsqueeze(0));
}

at::Tensor ExampleLayout::text_lengths(at::Device where) const {
  if (lengths.empty()) return at::full({1, 1}, before + length, at::device(where).dtype(at::kLong));
  if (!is_packed()) return own_part(*this, on_device(lengths, where).unsqueeze(1));
  std::vector<int64_t> all;
  for (const int64_t count : lengths) all.insert(all.end(), count, count);
  return own_part(*this, on_device(all, where).unsqueeze(0));
}

at::Tensor ExampleLayout::real_tokens(at::Device where) const {
  const bool fills_rows = lengths.empty() || is_packed();
  if (fills_rows && (!split.is_split() || split.padded() == split.tokens)) return {};
  const at::Tensor columns = at::arange(length, at::device(where).dtype(at::kLong));
  const at::Tensor real =
      fills_rows ? columns.ge(0) : columns.lt(on_device(lengths, where).unsqueeze(1));
  return split.local(real.expand({rows, length}), 0)
      .flatten()
      .chunk(split.tensor.size())[split.tensor.rank()];
}

at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const ExampleLayout& layout, const AttentionOptions& options,
                  KVCache::Layer* cache) {
  if (layout.split.is_split()) return attend_split(queries, keys, values, layout, options);
  if (cache != nullptr && cache->keys.defined()) {
    const int64_t first = options.window > 0 ? -options.window : 0;
    keys = at::cat({cache->keys, keys}, 2).slice(2, first);
    values = at::cat({cache->values, values}, 2).slice(2, first);
  }
  if (cache != nullptr) *cache = {keys, values};
  std::optional<parallel::ShardRandomness> per_rank_rng;
  if (options.dropout > 0) per_rank_rng.emplace(options.ranks, queries.device());
  return torch_ext::cross_checked(queries, [&] {
    return attend_examples(queries, keys, values, layout, options, cache != nullptr);
  });
}

}  // namespace deepshard::models
