#pragma once

#include <deepshard/common/api.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <torch/nn/pimpl.h>

namespace torch::nn {
class Embedding;
}

// Each rank has an equally long range of the vocabulary. Ranges that reach past its end are padded
// with rows of zeros, which never take part.
namespace deepshard::parallel {

/// A vocabulary-parallel embedding, output head, or both at once.
class DEEPSHARD_API VocabularyImpl : public SplitModule {
 public:
  VocabularyImpl(const torch::nn::Embedding& full, Group group);
  /// `full` is [vocabulary, width]. Looking up `padding_id`, if it is 0 or more, gives its row no
  /// gradient.
  VocabularyImpl(const at::Tensor& full, Group group, int64_t padding_id = -1);

  /// Returns the embeddings of `ids`. Both the ids and the result are replicated.
  at::Tensor forward(const at::Tensor& ids);
  /// Returns the logits of this rank's range, for `cross_entropy`.
  at::Tensor logits(const at::Tensor& hidden);
  /// Returns the `cross_entropy` of `logits(hidden)`. Inside an engine, a vocabulary that is not
  /// split takes a faster path, which never holds more logits than would fill the weight's
  /// gradient.
  at::Tensor loss(const at::Tensor& hidden, const at::Tensor& targets, int64_t ignore_index = -100);

  /// Returns the size of the full vocabulary, without padding.
  int64_t size() const { return size_; }

  at::Tensor weight;
  /// If it is above 0, each logit x becomes `logit_cap * tanh(x / logit_cap)`, as in Gemma 2.
  double logit_cap = 0;

 private:
  at::Tensor loss_of_all_rows(const at::Tensor& hidden, const at::Tensor& targets,
                              int64_t ignore_index);

  int64_t size_;
  int64_t padding_id_;
};
TORCH_MODULE(Vocabulary);

/// Returns the mean cross-entropy, replicated and in fp32 or wider, without gathering the logits.
/// `logits` is [..., this rank's range], and `targets` is [...].
DEEPSHARD_API at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                       int64_t vocabulary, const Group& group,
                                       int64_t ignore_index = -100);

}  // namespace deepshard::parallel
