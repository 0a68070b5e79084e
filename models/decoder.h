#pragma once

// A family describes its model once, as a DecoderSpec. The module and the pipeline are both made
// from that, so their parameters have the same names and the same initial values.
#include <deepshard/models/layers.h>
#include <deepshard/models/pipeline_builder.h>

namespace deepshard::models {

/// One transformer block. Its activations are [tokens, width]; only attention needs to know where
/// the samples end.
class DecoderBlock : public torch::nn::Module {
 public:
  using Module::Module;

  /// Runs the block. `rope` is undefined in a family without rotary embeddings. `cache` is the
  /// block's KV cache, or null.
  virtual at::Tensor run(at::Tensor x, int64_t samples, const at::Tensor& rope,
                         KVCache::Layer* cache) const = 0;
  at::Tensor forward(at::Tensor x, int64_t samples, const at::Tensor& rope) const {
    return run(std::move(x), samples, rope, nullptr);
  }
};

/// The layers of a decoder-only language model, in order, with their names in Hugging Face's files.
struct DecoderSpec {
  template <class Module>
  struct Layer {
    std::string name;
    std::function<std::shared_ptr<Module>()> make;
  };

  std::string family;
  std::string prefix;  ///< what the files put before every name but the head's
  int64_t positions;
  Layer<parallel::VocabularyImpl> embedding;
  /// A family has one of these two. `rope` gives the cosines and sines of `count` positions.
  std::optional<Layer<PositionEmbedding>> position_embedding{};
  std::function<at::Tensor(int64_t first, int64_t count, at::Device where)> rope{};
  std::string blocks_name;
  int64_t blocks;
  std::function<std::shared_ptr<DecoderBlock>(int64_t index)> make_block;
  Layer<Norm> norm;
  Layer<parallel::VocabularyImpl> head;  ///< tied if it has the embedding's name
};

/// Builds the model as one module.
std::shared_ptr<LanguageModel> make_module(const DecoderSpec& spec);
/// Adds the model's layers to a pipeline.
void add_pipeline_layers(const DecoderSpec& spec, PipelineBuilder& layers);

}  // namespace deepshard::models
