#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <deepshard/activation/sequential.h>
#include <deepshard/common/fail.h>
#include <deepshard/models/block.h>
#include <deepshard/models/decoder.h>
#include <deepshard/models/head.h>
#include <deepshard/models/random_matrix.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/random.h>
#include <deepshard/parallel/tensor/replication_check.h>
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
    auto layer = std::make_shared<VocabularyImpl>(values, groups.tensor, padding);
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
    return finished(block_name(c, index), std::make_shared<DecoderBlock>(c, index, groups));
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
  ModelGroups groups;
  FinishLayer finish;
};

at::Tensor embed(const DecoderConfig& c, VocabularyImpl& table, const at::Tensor& ids,
                 const TokenSplit& split) {
  if (split.sequence.size() > 1)
    parallel::require_equal_across_ranks(ids, split.sequence, "the input of the model");
  at::Tensor x = table.forward(split.local(ids, 0));
  if (!c.scales_embedding) return x;
  // Transformers rounds the factor to the weight's type.
  const auto factor = static_cast<float>(std::sqrt(c.width));
  if (x.scalar_type() == at::kBFloat16) return x * c10::BFloat16(factor);
  return x.scalar_type() == at::kHalf ? x * c10::Half(factor) : x * factor;
}

at::Tensor add_positions(const PositionEmbedding& table, const at::Tensor& x,
                         const ExampleLayout& layout) {
  std::optional<parallel::ShardRandomness> per_rank_rng;
  if (table.dropout > 0 && table.is_training())
    per_rank_rng.emplace(layout.split.sequence, x.device());
  return table.forward(x, layout.positions(x.device()));
}

/// Turns the embeddings into the first block's input.
at::Tensor own_tokens(const at::Tensor& x, const TokenSplit& split) {
  return parallel::scatter(x.flatten(0, 1), split.tensor, 0);
}

at::Tensor final_states(const Norm& norm, const at::Tensor& x, const TokenSplit& split) {
  return parallel::gather(norm.forward(x, &split.tensor), split.tensor, 0);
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
    auto layout =
        ExampleLayout::of(inputs, lengths, cache != nullptr ? cache->length : 0, c_.positions);
    if (cache == nullptr) layout.split = TokenSplit::of(inputs.numel(), embedding_->group());
    if (cache != nullptr) {
      if (layout.before > 0 && layout.length != 1)
        fail("next_logits takes one token at a time after its first call, not {}", layout.length);
      const at::Tensor all = layout.before > 0 ? at::cat({cache->tokens, inputs}, 1) : inputs;
      if (outgrows_short_factors(layout)) return hidden(all, {}, &(*cache = {}));
      cache->tokens = all;
      cache->length += layout.length;
      cache->layers.resize(blocks_.size());
    }
    at::Tensor x = embed(c_, *embedding_, inputs, layout.split);
    if (position_embedding_) x = add_positions(*position_embedding_, x, layout);
    x = own_tokens(x, layout.split);
    const Values ropes = rope_tables(c_, layout, x);
    if (recomputes() && cache == nullptr)
      return final_states(*norm_,
                          checkpoint_sequential(blocks_, std::nullopt, std::move(x), layout, ropes),
                          layout.split);
    for (size_t i = 0; i < blocks_.size(); ++i)
      x = blocks_[i]->run(x, layout, ropes, cache != nullptr ? &cache->layers[i] : nullptr);
    return final_states(*norm_, x, layout.split);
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

/// What passes between a pipeline's layers: the states, the rotary tables, and a description of the
/// examples. That holds the number of rows, their length, and then the examples' lengths if there
/// are any. It stays on the CPU, where attention reads it.
struct Flow {
  Flow(const Values& values, const Group& tensor_group)
      : x(values.front()), ropes(values.begin() + 1, values.end() - 1) {
    const std::span numbers(values.back().const_data_ptr<int64_t>(), values.back().numel());
    layout = {numbers[0],
              numbers[1],
              {numbers.begin() + 2, numbers.end()},
              0,
              TokenSplit::of(numbers[0] * numbers[1], tensor_group)};
  }

  at::Tensor x;
  Values ropes;
  ExampleLayout layout{};
};

Values run_embedding(const DecoderConfig& c, VocabularyImpl& table, const Values& inputs) {
  if (inputs.empty() || inputs.size() > 2)
    fail("a language model takes token ids, and perhaps the examples' lengths");
  auto layout =
      ExampleLayout::of(inputs[0], inputs.size() == 2 ? inputs[1] : at::Tensor(), 0, c.positions);
  layout.split = TokenSplit::of(inputs[0].numel(), table.group());
  const at::Tensor x = embed(c, table, inputs[0], layout.split);
  Values flow{c.names.position_embedding.empty() ? own_tokens(x, layout.split) : x};
  std::ranges::copy(rope_tables(c, layout, x), std::back_inserter(flow));
  std::vector<int64_t> numbers{layout.rows, layout.length};
  numbers.insert(numbers.end(), layout.lengths.begin(), layout.lengths.end());
  flow.push_back(at::tensor(numbers));
  return flow;
}

/// Takes the states and their description. It returns the loss if targets follow, and otherwise the
/// logits.
at::Tensor run_head(VocabularyImpl& head, const Values& values) {
  if (values.size() > 3) fail("a language model takes one tensor of targets");
  const Flow flow({values[0], values[1]}, head.group());
  if (values.size() == 3) return loss_of_states(head, flow.x, values[2], flow.layout.split);
  return logits_of_states(head, flow.x, flow.layout.split)
      .unflatten(0, {flow.layout.rows, flow.layout.length});
}

}  // namespace

std::shared_ptr<LanguageModel> make_module(const DecoderConfig& c, const ModelGroups& groups,
                                           const FinishLayer& finish) {
  return std::make_shared<Decoder>(LayerFactory{c, groups, finish});
}

std::shared_ptr<Pipeline> make_pipeline(const DecoderConfig& c, const ModelGroups& groups,
                                        int64_t sequence, const FinishLayer& finish) {
  const auto make = std::make_shared<const LayerFactory>(LayerFactory{c, groups, finish});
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
          const Flow flow(values, make->groups.tensor);
          values[0] = own_tokens(add_positions(table, flow.x, flow.layout), flow.layout.split);
          return values;
        });
  }
  for (int64_t i = 0; i < c.layers(); ++i) {
    add([make, i] { return make->block(i); },
        [make](const DecoderBlock& block, Values values) {
          const Flow flow(values, make->groups.tensor);
          values[0] = block.forward(flow.x, flow.layout, flow.ropes);
          return values;
        });
  }
  add([make] { return make->norm(); },
      [make](const Norm& norm, const Values& values) {
        const Flow flow(values, make->groups.tensor);
        return Values{final_states(norm, flow.x, flow.layout.split), values.back()};
      });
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
