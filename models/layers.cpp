#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/models/layers.h>
#include <deepshard/parallel/random.h>

namespace deepshard::models {

at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const AttentionOptions& options, Past::Layer* past) {
  const bool continues = past != nullptr && past->keys.defined();  // with one token, which sees all
  if (continues) {
    keys = at::cat({past->keys, keys}, 2);
    values = at::cat({past->values, values}, 2);
  }
  if (past != nullptr) *past = {keys, values};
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

at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation) {
  return at::empty({rows, columns}).normal_(0, deviation);
}

}  // namespace deepshard::models
