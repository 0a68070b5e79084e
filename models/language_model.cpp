#include <deepshard/models/head.h>
#include <deepshard/models/language_model.h>

namespace deepshard::models {

at::Tensor LanguageModel::loss(const at::Tensor& inputs, const at::Tensor& targets) {
  return loss_of_examples(inputs, {}, targets);
}

at::Tensor LanguageModel::loss_of_examples(const at::Tensor& inputs, const at::Tensor& lengths,
                                           const at::Tensor& targets) {
  return loss_of_states(*head_, hidden(inputs, lengths, nullptr), targets,
                        TokenSplit::of(inputs.numel(), head_->group()));
}

at::Tensor LanguageModel::logits(const at::Tensor& inputs) {
  return logits_of_states(*head_, hidden(inputs, {}, nullptr),
                          TokenSplit::of(inputs.numel(), head_->group()))
      .unflatten(0, inputs.sizes());
}

at::Tensor LanguageModel::next_logits(const at::Tensor& inputs, KVCache& cache) {
  const at::Tensor states = hidden(inputs, {}, &cache);
  return logits_of_states(*head_, states.unflatten(0, {inputs.size(0), -1}).select(1, -1));
}

}  // namespace deepshard::models
