#include <deepshard/config_schemas/fail.h>
#include <deepshard/models/language_model.h>
#include <deepshard/parallel/operators.h>

namespace deepshard::models {

at::Tensor LanguageModel::loss(const at::Tensor& inputs, const at::Tensor& targets) {
  require_fit(inputs, 0);
  return head_->loss(hidden(inputs, nullptr), targets);
}

at::Tensor LanguageModel::logits(const at::Tensor& inputs) {
  require_fit(inputs, 0);
  return whole_logits(hidden(inputs, nullptr)).unflatten(0, inputs.sizes());
}

at::Tensor LanguageModel::next_logits(const at::Tensor& inputs, Past& past) {
  require_fit(inputs, past.length);
  if (past.length > 0 && inputs.size(1) != 1)
    fail("next_logits takes one token at a time after its first call, not {}", inputs.size(1));
  past.layers.resize(layers_);
  const at::Tensor states = hidden(inputs, &past).unflatten(0, inputs.sizes());
  past.length += inputs.size(1);
  return whole_logits(states.select(1, -1));
}

void LanguageModel::require_fit(const at::Tensor& inputs, int64_t before) const {
  if (inputs.dim() != 2)
    fail("token ids must be [samples, length], not of {} dimensions", inputs.dim());
  if (before + inputs.size(1) > positions_)
    fail("{} tokens do not fit the model's {} positions", before + inputs.size(1), positions_);
}

at::Tensor LanguageModel::whole_logits(const at::Tensor& states) {
  return parallel::gather(head_->logits(states), head_->group()).narrow(-1, 0, vocabulary());
}

}  // namespace deepshard::models
