#include <deepshard/common/fail.h>
#include <deepshard/models/language_model.h>
#include <deepshard/models/layers.h>
#include <deepshard/parallel/operators.h>

namespace deepshard::models {

at::Tensor LanguageModel::loss(const at::Tensor& inputs, const at::Tensor& targets) {
  require_token_ids(inputs, 0, positions_);
  return head_->loss(hidden(inputs, nullptr), targets);
}

at::Tensor LanguageModel::logits(const at::Tensor& inputs) {
  require_token_ids(inputs, 0, positions_);
  return full_logits(hidden(inputs, nullptr)).unflatten(0, inputs.sizes());
}

at::Tensor LanguageModel::next_logits(const at::Tensor& inputs, KVCache& cache) {
  require_token_ids(inputs, cache.length, positions_);
  if (cache.length > 0 && inputs.size(1) != 1)
    fail("next_logits takes one token at a time after its first call, not {}", inputs.size(1));
  cache.layers.resize(layers_);
  const at::Tensor states = hidden(inputs, &cache).unflatten(0, inputs.sizes());
  cache.length += inputs.size(1);
  return full_logits(states.select(1, -1));
}

at::Tensor LanguageModel::full_logits(const at::Tensor& states) {
  return parallel::gather(head_->logits(states), head_->group()).narrow(-1, 0, vocabulary());
}

}  // namespace deepshard::models
