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

/// An embedding, an output head, or both at once.
class DEEPSHARD_API VocabularyImpl : public SplitModule {
 public:
  VocabularyImpl(const torch::nn::Embedding& whole, Group group);
  /// `whole` is [vocabulary, width]. Looking up `padding_id`, if it is 0 or more, gives its row no
  /// gradient.
  VocabularyImpl(const at::Tensor& whole, Group group, int64_t padding_id = -1);

  /// The replicated embeddings of replicated ids.
  at::Tensor forward(const at::Tensor& ids);
  /// The logits of this rank's range, for `cross_entropy`.
  at::Tensor logits(const at::Tensor& hidden);
  /// The `cross_entropy` of those. Inside an engine, a vocabulary that is not split takes less
  /// time, and never holds more logits than would fill its own gradient.
  at::Tensor loss(const at::Tensor& hidden, const at::Tensor& targets, int64_t ignore_index = -100);

  /// Without padding.
  int64_t size() const { return size_; }

  at::Tensor weight;

 private:
  int64_t size_;
  int64_t padding_id_;
};
TORCH_MODULE(Vocabulary);

/// The replicated mean cross-entropy, in fp32 or wider, without gathering the logits. `logits` are
/// [..., this rank's range], and `targets` are [...].
DEEPSHARD_API at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                       int64_t vocabulary, const Group& group,
                                       int64_t ignore_index = -100);

}  // namespace deepshard::parallel
