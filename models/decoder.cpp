#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <deepshard/activation/sequential.h>
#include <deepshard/common/fail.h>
#include <deepshard/models/block.h>
#include <deepshard/models/decoder.h>
#include <deepshard/models/random_matrix.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/torch_ext/generators.h>

#include <cmath>

namespace deepshard::models {
namespace {

using parallel::VocabularyImpl;
using pipeline::Values;

std::string block_name(const DecoderConfig& c, int64_t index) {
  return c.names.blocks + "." + std::to_string(index);
}
std::string head_name(const DecoderConfig& c) { return c.tied ? c.names.embedding : "lm_head"; }

/// Makes the layers, with random initial weights that `finish` may replace.
struct LayerFactory {
  std::shared_ptr<VocabularyImpl> table(const std::string& name) const {
    const int64_t padding = name == c.names.embedding ? c.training.padding_id : -1;
    const at::Tensor values =
        random_matrix(c.vocabulary, c.width, c.training.initializer_range, padding);
    auto layer = std::make_shared<VocabularyImpl>(values, ranks, padding);
    layer->logit_cap = c.logit_cap;
    return finished(name, layer);
  }

  std::shared_ptr<PositionEmbedding> positions() const {
    return finished(c.names.position_embedding,
                    std::make_shared<PositionEmbedding>(
                        random_matrix(c.positions, c.width, c.training.initializer_range),
                        c.training.embedding_dropout));
  }

  std::shared_ptr<DecoderBlock> block(int64_t index) const {
    return finished(block_name(c, index), std::make_shared<DecoderBlock>(c, index, ranks));
  }

  std::shared_ptr<Norm> norm() const {
    return finished(c.names.final_norm, std::make_shared<Norm>(c, c.width));
  }

  template <class Layer>
  std::shared_ptr<Layer> finished(const std::string& name, std::shared_ptr<Layer> layer) const {
    for (const auto& param : layer->named_parameters()) {
      if (c.training.lora && !is_lora_parameter(param.key()))
        param.value().set_requires_grad(false);
    }
    if (finish) finish(name, *layer);
    return layer;
  }

  DecoderConfig c;
  Group ranks;
  FinishLayer finish;
};

at::Tensor embed(const DecoderConfig& c, VocabularyImpl& table, const at::Tensor& ids) {
  at::Tensor x = table.forward(ids);
  if (!c.scales_embedding) return x;
  // Transformers rounds the factor to the weight's type.
  const auto factor = static_cast<float>(std::sqrt(c.width));
  if (x.scalar_type() == at::kBFloat16) return x * c10::BFloat16(factor);
  return x.scalar_type() == at::kHalf ? x * c10::Half(factor) : x * factor;
}

Values rope_tables(const DecoderConfig& c, const ExampleLayout& layout, const at::Tensor& x) {
  Values tables;
  for (const RopeConfig& rope : c.ropes) {
    const bool reads_lengths = rope.scaling == RopeConfig::Scaling::longrope;
    tables.push_back(rope_table(rope, layout.positions(x.device()),
                                reads_lengths ? layout.text_lengths(x.device()) : at::Tensor())
                         .to(x.dtype()));
  }
  return tables;
}

class Decoder final : public LanguageModel {
 public:
  explicit Decoder(const LayerFactory& make)
      : LanguageModel(make.c.family, make.c.positions), c_(make.c) {
    // Each layer gets the initial values that it would get in a pipeline.
    const uint64_t seed = at::randint(INT64_MAX, {}, at::kLong).item<int64_t>();
    const auto seeded = [&](const std::string& name, const auto& layer) {
      const torch_ext::ForkRngGuard forked_rng(torch_ext::seed_for(seed, name), at::kCPU);
      return layer();
    };
    const auto add = [&](const std::string& name, const auto& layer) {
      return register_module(name, seeded(name, layer));
    };
    embedding_ = add(c_.names.embedding, [&] { return make.table(c_.names.embedding); });
    if (!c_.names.position_embedding.empty())
      position_embedding_ = add(c_.names.position_embedding, [&] { return make.positions(); });
    const auto list = register_module(c_.names.blocks, std::make_shared<torch::nn::Module>());
    for (int64_t i = 0; i < c_.layers(); ++i)
      blocks_.push_back(list->register_module(
          std::to_string(i), seeded(block_name(c_, i), [&] { return make.block(i); })));
    norm_ = add(c_.names.final_norm, [&] { return make.norm(); });
    head_ = c_.tied ? embedding_ : add(head_name(c_), [&] { return make.table(head_name(c_)); });
  }

 private:
  at::Tensor hidden(const at::Tensor& inputs, const at::Tensor& lengths, KVCache* cache) override {
    const auto layout =
        ExampleLayout::of(inputs, lengths, cache != nullptr ? cache->length : 0, c_.positions);
    if (cache != nullptr) {
      if (layout.before > 0 && layout.length != 1)
        fail("next_logits takes one token at a time after its first call, not {}", layout.length);
      const at::Tensor all = layout.before > 0 ? at::cat({cache->tokens, inputs}, 1) : inputs;
      if (outgrows_short_factors(layout)) return hidden(all, {}, &(*cache = {}));
      cache->tokens = all;
      cache->length += layout.length;
      cache->layers.resize(blocks_.size());
    }
    at::Tensor x = embed(c_, *embedding_, inputs);
    if (position_embedding_) x = position_embedding_->forward(x, layout.positions(x.device()));
    x = x.flatten(0, 1);
    const Values ropes = rope_tables(c_, layout, x);
    if (recomputes() && cache == nullptr)
      return norm_->forward(
          checkpoint_sequential(blocks_, std::nullopt, std::move(x), layout, ropes));
    for (size_t i = 0; i < blocks_.size(); ++i)
      x = blocks_[i]->run(x, layout, ropes, cache != nullptr ? &cache->layers[i] : nullptr);
    return norm_->forward(x);
  }

  /// With longrope, the first token past the original positions changes all earlier keys.
  bool outgrows_short_factors(const ExampleLayout& layout) const {
    return std::ranges::any_of(c_.ropes, [&](const RopeConfig& rope) {
      return rope.scaling == RopeConfig::Scaling::longrope &&
             layout.before == rope.original_positions;
    });
  }

  DecoderConfig c_;
  std::shared_ptr<VocabularyImpl> embedding_;
  std::shared_ptr<PositionEmbedding> position_embedding_;
  std::vector<std::shared_ptr<DecoderBlock>> blocks_;
  std::shared_ptr<Norm> norm_;
};

/// What passes between a pipeline's layers: the states as [rows, length, width], the rotary tables,
/// and then the examples' lengths if there are any. Those stay on the CPU, where attention reads
/// them.
struct Flow {
  Flow(const DecoderConfig& c, const Values& values)
      : x(values.front()),
        ropes(values.begin() + 1, values.begin() + 1 + std::ssize(c.ropes)),
        layout{x.size(0), x.size(1)} {
    if (values.size() == 1 + ropes.size()) return;
    const at::Tensor& lengths = values.back();
    layout.lengths.assign(lengths.const_data_ptr<int64_t>(),
                          lengths.const_data_ptr<int64_t>() + lengths.numel());
  }

  at::Tensor x;
  Values ropes;
  ExampleLayout layout;
};

Values run_embedding(const DecoderConfig& c, VocabularyImpl& table, const Values& inputs) {
  if (inputs.empty() || inputs.size() > 2)
    fail("a language model takes token ids, and perhaps the examples' lengths");
  const at::Tensor lengths =
      inputs.size() == 2 ? inputs[1].to(at::kCPU, at::kLong).contiguous() : at::Tensor();
  const auto layout = ExampleLayout::of(inputs[0], lengths, 0, c.positions);
  Values flow{embed(c, table, inputs[0])};
  std::ranges::copy(rope_tables(c, layout, flow[0]), std::back_inserter(flow));
  if (lengths.defined()) flow.push_back(lengths);
  return flow;
}

/// Returns the loss if it gets targets, and otherwise the logits.
at::Tensor run_head(VocabularyImpl& head, const Values& states_and_targets) {
  const at::Tensor& states = states_and_targets.front();
  if (states_and_targets.size() > 2) fail("a language model takes one tensor of targets");
  if (states_and_targets.size() == 2) return head.loss(states.flatten(0, 1), states_and_targets[1]);
  return parallel::gather(head.logits(states), head.group()).narrow(-1, 0, head.size());
}

}  // namespace

std::shared_ptr<LanguageModel> make_module(const DecoderConfig& c, const Group& ranks,
                                           const FinishLayer& finish) {
  return std::make_shared<Decoder>(LayerFactory{c, ranks, finish});
}

std::shared_ptr<Pipeline> make_pipeline(const DecoderConfig& c, const Group& ranks,
                                        int64_t sequence, const FinishLayer& finish) {
  const auto make = std::make_shared<const LayerFactory>(LayerFactory{c, ranks, finish});
  const std::vector<std::string> names = layer_names(c);
  const std::vector<double> costs = shape_of(c, sequence).costs(sequence);
  auto layers = std::make_shared<Pipeline>();
  size_t index = 0;
  const auto add = [&](const auto& layer, const auto& call) {
    layers->add(names[index], layer, call, {.cost = costs.at(index)});
    ++index;
  };
  add([make] { return make->table(make->c.names.embedding); },
      [make](VocabularyImpl& table, const Values& inputs) {
        return run_embedding(make->c, table, inputs);
      });
  if (!c.names.position_embedding.empty()) {
    add([make] { return make->positions(); },
        [make](const PositionEmbedding& table, Values values) {
          const Flow flow(make->c, values);
          values[0] = table.forward(flow.x, flow.layout.positions(flow.x.device()));
          return values;
        });
  }
  for (int64_t i = 0; i < c.layers(); ++i) {
    add([make, i] { return make->block(i); },
        [make](const DecoderBlock& block, Values values) {
          const Flow flow(make->c, values);
          values[0] =
              block.forward(flow.x.flatten(0, 1), flow.layout, flow.ropes).view(flow.x.sizes());
          return values;
        });
  }
  add([make] { return make->norm(); },
      [](const Norm& norm, const Values& values) { return norm.forward(values.front()); });
  add([make] { return make->table(head_name(make->c)); }, &run_head);
  return layers;
}

std::vector<std::string> layer_names(const DecoderConfig& c) {
  std::vector<std::string> names{c.names.embedding};
  if (!c.names.position_embedding.empty()) names.push_back(c.names.position_embedding);
  for (int64_t i = 0; i < c.layers(); ++i) names.push_back(block_name(c, i));
  names.insert(names.end(), {c.names.final_norm, head_name(c)});
  return names;
}

}  // namespace deepshard::models
