#include <deepshard/models/language_model.h>
#include <deepshard/parallel/operators.h>

namespace deepshard::models {

at::Tensor LanguageModel::loss(const at::Tensor& inputs, const at::Tensor& targets) {
  return loss_of_examples(inputs, {}, targets);
}

at::Tensor LanguageModel::loss_of_examples(const at::Tensor& inputs, const at::Tensor& lengths,
                                           const at::Tensor& targets) {
  return head_->loss(hidden(inputs, lengths, nullptr), targets);
}

at::Tensor LanguageModel::logits(const at::Tensor& inputs) {
  return full_logits(hidden(inputs, {}, nullptr)).unflatten(0, inputs.sizes());
}

at::Tensor LanguageModel::next_logits(const at::Tensor& inputs, KVCache& cache) {
  const at::Tensor states = hidden(inputs, {}, &cache);
  return full_logits(states.unflatten(0, {inputs.size(0), -1}).select(1, -1));
}

at::Tensor LanguageModel::full_logits(const at::Tensor& states) {
  return parallel::gather(head_->logits(states), head_->group()).narrow(-1, 0, vocabulary());
}

}  // namespace deepshard::models
