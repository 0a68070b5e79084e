#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/models/layers.h>
#include <deepshard/parallel/tensor/random.h>

#include <numbers>

namespace deepshard::models {
namespace {

constexpr size_t kQuantiles = size_t{1} << 16;

/// Of the standard normal distribution, at the middles of equal shares. Newton's method finds each
/// from the one before.
std::vector<float> normal_quantiles() {
  std::vector<float> all;
  double x = 0;
  for (size_t i = 0; i < kQuantiles / 2; ++i) {
    const double above = 0.5 - (static_cast<double>(i) + 0.5) / kQuantiles;
    double step = 1;
    while (step > 1e-4) {
      const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
      step = (std::erfc(x / std::numbers::sqrt2) / 2 - above) / density;
      x += step;
    }
    all.insert(all.end(), {static_cast<float>(x), static_cast<float>(-x)});
  }
  return all;
}

}  // namespace

at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const AttentionOptions& options, Past::Layer* past) {
  const bool continues = past != nullptr && past->keys.defined();  // with one token, which sees all
  if (continues) {
    keys = at::cat({past->keys, keys}, 2);
    values = at::cat({past->values, values}, 2);
  }
  if (past != nullptr) *past = {keys, values};
  // On a GPU, the only fused kernel that takes fp32 does not take grouped queries, and the fallback
  // holds every weight of the attention.
  const bool is_fp32 = queries.scalar_type() == at::kFloat &&
                       !at::autocast::is_autocast_enabled(queries.device().type());
  if (const int64_t group = queries.size(1) / keys.size(1);
      group > 1 && is_fp32 && !queries.is_cpu()) {
    const auto repeated = [group](const at::Tensor& heads) {
      return heads.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
    };
    keys = repeated(keys);
    values = repeated(values);
  }
  std::optional<parallel::ShardRandomness> own_masks;
  if (options.dropout > 0) own_masks.emplace(options.ranks, queries.device());
  return at::scaled_dot_product_attention(queries, keys, values, {}, options.dropout, !continues,
                                          options.scale, keys.size(1) != queries.size(1))
      .transpose(1, 2)
      .reshape({queries.size(0) * queries.size(2), queries.size(1) * queries.size(3)});
}

void require_token_ids(const at::Tensor& inputs, int64_t before, int64_t positions) {
  if (inputs.dim() != 2)
    fail("token ids must be [samples, length], not of {} dimensions", inputs.dim());
  if (before + inputs.size(1) > positions)
    fail("{} tokens do not fit the model's {} positions", before + inputs.size(1), positions);
}

/// Drawing from a table is several times as fast as `normal_`, which would be a sixth of the time
/// to GPT-2's first step.
at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation) {
  static const std::vector<float> quantiles = normal_quantiles();
  auto state = static_cast<uint64_t>(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>());
  at::Tensor matrix = at::empty({rows, columns}, at::kFloat);
  const auto scale = static_cast<float>(deviation);
  uint64_t bits = 0;
  for (size_t i = 0; float& value : std::span(matrix.mutable_data_ptr<float>(), matrix.numel())) {
    bits = i++ % 4 == 0 ? splitmix64(state += 0x9E3779B97F4A7C15) : bits >> 16;
    value = scale * quantiles[bits % kQuantiles];
  }
  return matrix;
}

}  // namespace deepshard::models
