#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/parallel/pipeline/pipeline.h>
#include <deepshard/parallel/tensor/vocabulary.h>

namespace deepshard::models {

/// A KV cache: the attention keys and values of the tokens so far, which a further token reuses.
struct KVCache {
  struct Layer {
    at::Tensor keys;
    at::Tensor values;
  };
  std::vector<Layer> layers;
  at::Tensor tokens;
  int64_t length = 0;
};

/// A model that predicts each next token. Token ids are [samples, length].
class DEEPSHARD_API LanguageModel : public torch::nn::Module {
 public:
  /// Returns the mean cross-entropy, ignoring targets of -100.
  at::Tensor loss(const at::Tensor& inputs, const at::Tensor& targets);
  /// Returns that loss for examples of unequal `lengths`, which do not attend to each other. They
  /// are either packed into one row, where each starts again at position 0, or each is at the start
  /// of a row of its own, where the targets of the padding must be -100.
  at::Tensor loss_of_examples(const at::Tensor& inputs, const at::Tensor& lengths,
                              const at::Tensor& targets);
  /// Returns the logits, as [samples, length, vocabulary].
  at::Tensor logits(const at::Tensor& inputs);
  /// Returns the logits of each sample's last token, as [samples, vocabulary]. The inputs follow
  /// the tokens in `cache`, and are added to it; after the first call they must be one token long.
  at::Tensor next_logits(const at::Tensor& inputs, KVCache& cache);

  /// Returns the number of token ids.
  int64_t vocabulary() const { return head_->size(); }
  /// Returns the maximum sequence length.
  int64_t positions() const { return positions_; }

  /// Turns activation checkpointing of the blocks on or off.
  void set_recompute(bool on) { recompute_ = on; }
  bool recomputes() const { return recompute_; }

 protected:
  LanguageModel(std::string name, int64_t positions)
      : Module(std::move(name)), positions_(positions) {}

  /// Returns the hidden states after the last norm, as [tokens, width]. `lengths` may be undefined,
  /// and `cache` null. With a cache, the states may start with those of earlier tokens. Without
  /// one, they are only those of this rank of the sequence group.
  virtual at::Tensor hidden(const at::Tensor& inputs, const at::Tensor& lengths,
                            KVCache* cache) = 0;

  std::shared_ptr<parallel::VocabularyImpl> head_;

 private:
  int64_t positions_;
  bool recompute_ = false;
};

/// Builds a preset, or the model of a Hugging Face folder, in fp32 on the CPU. In an
/// engine's factory, pass the mesh, or for a model without experts `mesh.tensor()`. Throws Error
/// for anything that it would read wrongly.
DEEPSHARD_API std::shared_ptr<LanguageModel> load(const std::string& name,
                                                  const Group& tensor_group = {});

DEEPSHARD_API std::shared_ptr<LanguageModel> load(const std::string& name, const Mesh& mesh);

/// Builds the same model as `load`, with the same weights, as a Pipeline. A micro-batch has one
/// tensor of token ids and one of targets, and a prediction is the logits.
DEEPSHARD_API std::shared_ptr<Pipeline> load_pipeline(const std::string& name,
                                                      const Group& tensor_group = {});
DEEPSHARD_API std::shared_ptr<Pipeline> load_pipeline(const std::string& name, const Mesh& mesh);

}  // namespace deepshard::models
