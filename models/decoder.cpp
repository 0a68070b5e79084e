#include <ATen/ops/randint.h>
#include <deepshard/activation/sequential.h>
#include <deepshard/common/fail.h>
#include <deepshard/models/decoder.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/torch_ext/generators.h>

namespace deepshard::models {
namespace {

/// Builds a layer with the same initial values that it would get in a pipeline.
template <class Make>
auto make_seeded(uint64_t seed, const std::string& name, const Make& make) {
  const torch_ext::ForkRngGuard forked_rng(torch_ext::seed_for(seed, name), at::kCPU);
  return make();
}

class Decoder final : public LanguageModel {
 public:
  explicit Decoder(const DecoderSpec& spec)
      : LanguageModel(spec.family, spec.blocks, spec.positions), rope_(spec.rope) {
    const uint64_t seed = at::randint(INT64_MAX, {}, at::kLong).item<int64_t>();
    const auto add = [&](const auto& layer) {
      return register_module(layer.name, make_seeded(seed, layer.name, layer.make));
    };
    embedding_ = add(spec.embedding);
    if (spec.position_embedding) position_embedding_ = add(*spec.position_embedding);
    const auto list = register_module(spec.blocks_name, std::make_shared<torch::nn::Module>());
    for (int64_t i = 0; i < spec.blocks; ++i) {
      const std::string name = std::to_string(i);
      blocks_.push_back(list->register_module(
          name,
          make_seeded(seed, spec.blocks_name + "." + name, [&] { return spec.make_block(i); })));
    }
    norm_ = add(spec.norm);
    head_ = spec.head.name == spec.embedding.name ? embedding_ : add(spec.head);
  }

 private:
  at::Tensor hidden(const at::Tensor& inputs, KVCache* cache) override {
    const int64_t samples = inputs.size(0);
    const int64_t first = cache != nullptr ? cache->length : 0;
    at::Tensor x = embedding_->forward(inputs);
    if (position_embedding_) x = position_embedding_->forward(x, first);
    x = x.flatten(0, 1);
    const at::Tensor rope =
        rope_ ? rope_(first, inputs.size(1), x.device()).to(x.dtype()) : at::Tensor();
    if (recomputes() && cache == nullptr)
      return norm_->forward(
          checkpoint_sequential(blocks_, std::nullopt, std::move(x), samples, rope));
    for (size_t i = 0; i < blocks_.size(); ++i)
      x = blocks_[i]->run(x, samples, rope, cache != nullptr ? &cache->layers[i] : nullptr);
    return norm_->forward(x);
  }

  decltype(DecoderSpec::rope) rope_;
  std::shared_ptr<parallel::VocabularyImpl> embedding_;
  std::shared_ptr<PositionEmbedding> position_embedding_;
  std::vector<std::shared_ptr<DecoderBlock>> blocks_;
  std::shared_ptr<Norm> norm_;
};

/// Returns the loss if it gets targets, and otherwise the logits.
at::Tensor run_head(parallel::VocabularyImpl& head, const pipeline::Values& states_and_targets) {
  const at::Tensor& states = states_and_targets.front();
  if (states_and_targets.size() > 2) fail("a language model takes one tensor of targets");
  if (states_and_targets.size() == 2) return head.loss(states.flatten(0, 1), states_and_targets[1]);
  return parallel::gather(head.logits(states), head.group()).narrow(-1, 0, head.size());
}

}  // namespace

std::shared_ptr<LanguageModel> make_module(const DecoderSpec& spec) {
  return std::make_shared<Decoder>(spec);
}

/// The states pass from layer to layer as [samples, length, width], followed by any rotary table.
void add_pipeline_layers(const DecoderSpec& spec, PipelineBuilder& layers) {
  layers.add(spec.embedding.name, spec.embedding.make,
             [rope = spec.rope, positions = spec.positions](parallel::VocabularyImpl& embedding,
                                                            const at::Tensor& inputs) {
               require_token_ids(inputs, 0, positions);
               const at::Tensor x = embedding.forward(inputs);
               if (!rope) return pipeline::Values{x};
               return pipeline::Values{x, rope(0, inputs.size(1), x.device()).to(x.dtype())};
             });
  if (spec.position_embedding)
    layers.add(spec.position_embedding->name, spec.position_embedding->make);
  for (int64_t i = 0; i < spec.blocks; ++i) {
    layers.add(
        spec.blocks_name + "." + std::to_string(i), [make = spec.make_block, i] { return make(i); },
        [](const DecoderBlock& block, pipeline::Values values) {
          at::Tensor& x = values.front();
          const at::Tensor rope = values.size() > 1 ? values[1] : at::Tensor();
          x = block.forward(x.flatten(0, 1), x.size(0), rope).view(x.sizes());
          return values;
        });
  }
  layers.add(spec.norm.name, spec.norm.make, [](const Norm& norm, const pipeline::Values& values) {
    return norm.forward(values.front());
  });
  layers.add(spec.head.name, spec.head.make, run_head);
}

}  // namespace deepshard::models
