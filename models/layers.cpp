#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>
#include <deepshard/common/fail.h>
#include <deepshard/models/layers.h>
#include <deepshard/parallel/tensor/random.h>

namespace deepshard::models {

at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const AttentionOptions& options, KVCache::Layer* cache) {
  const bool continues =
      cache != nullptr && cache->keys.defined();  // with one token, which sees all
  if (continues) {
    keys = at::cat({cache->keys, keys}, 2);
    values = at::cat({cache->values, values}, 2);
  }
  if (cache != nullptr) *cache = {keys, values};
  // On a GPU, the only fused kernel that takes fp32 does not take grouped queries, and the fallback
  // materializes the full attention matrix.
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
  std::optional<parallel::ShardRandomness> per_rank_rng;
  if (options.dropout > 0) per_rank_rng.emplace(options.ranks, queries.device());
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

at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation) {
  return at::empty({rows, columns}, at::kFloat).normal_(0, deviation);
}

std::shared_ptr<parallel::ParallelLinear> random_linear(int64_t inputs, int64_t outputs,
                                                        double deviation, bool has_bias,
                                                        const Group& ranks,
                                                        parallel::ParallelLinear::Layout layout) {
  const at::Tensor weight = layout.transposed ? random_matrix(inputs, outputs, deviation)
                                              : random_matrix(outputs, inputs, deviation);
  return std::make_shared<parallel::ParallelLinear>(
      weight.requires_grad_(), has_bias ? at::zeros({outputs}).requires_grad_() : at::Tensor(),
      ranks, layout);
}

Norm::Norm(Kind kind, int64_t width, double its_epsilon)
    : weight(register_parameter("weight", at::ones({width}))), epsilon(its_epsilon) {
  if (kind == layer) bias = register_parameter("bias", at::zeros({width}));
}

at::Tensor Norm::forward(const at::Tensor& x) const {
  if (bias.defined()) return at::layer_norm(x, weight.sizes(), weight, bias, epsilon);
  return at::rms_norm(x, weight.sizes(), weight, epsilon);
}

PositionEmbedding::PositionEmbedding(const at::Tensor& table, double its_dropout)
    : weight(register_parameter("weight", table)), dropout(its_dropout) {}

at::Tensor PositionEmbedding::forward(const at::Tensor& x, int64_t first) const {
  const at::Tensor positions = at::arange(first, first + x.size(1), x.options().dtype(at::kLong));
  return at::dropout(x + at::embedding(weight, positions), dropout, is_training());
}

}  // namespace deepshard::models
