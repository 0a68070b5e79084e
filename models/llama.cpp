#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/zeros.h>
#include <deepshard/deepshard.h>
#include <deepshard/models/layers.h>
#include <deepshard/models/llama.h>

#include <cmath>
#include <numbers>

// Activations are [tokens, width], as in GPT-2.
namespace deepshard::models {
namespace {
namespace llama {

using at::Tensor;
using std::make_shared;
using std::shared_ptr;
using torch::nn::Module;

/// Unlike the stock layers, several of these can read one shared input, so that backward sums once.
struct Projection : parallel::SplitModule {
  enum Splits { outputs, inputs };

  Projection(const Tensor& whole, Splits splits, bool has_bias, const Group& ranks)
      : SplitModule(ranks),
        weight(register_split("weight", whole, {.dim = splits})),
        sums(splits == inputs && ranks.size() > 1) {
    if (!has_bias) return;
    const Tensor zeros = at::zeros({whole.size(0)});
    bias = splits == inputs ? register_parameter("bias", zeros) : register_split("bias", zeros, {});
  }

  Tensor forward(const Tensor& x) const {
    if (!sums) return at::linear(x, weight, bias);
    const Tensor total = parallel::sum(at::linear(x, weight), group());
    return bias.defined() ? total + bias.to(total.dtype()) : total;
  }

  Tensor weight;
  Tensor bias;
  bool sums;
};

struct Sublayer : parallel::SplitModule {
  Sublayer(const LlamaConfig& c, bool biases, const Group& ranks)
      : SplitModule(ranks),
        width_(c.hidden_size),
        deviation_(c.initializer_range),
        biases_(biases) {}

  shared_ptr<Projection> widening(const char* name, int64_t size) {
    return register_module(name, make_shared<Projection>(random_matrix(size, width_, deviation_),
                                                         Projection::outputs, biases_, group()));
  }

  shared_ptr<Projection> narrowing(const char* name, int64_t size) {
    return register_module(name, make_shared<Projection>(random_matrix(width_, size, deviation_),
                                                         Projection::inputs, biases_, group()));
  }

  Tensor share(const Tensor& x) {
    require_replicated(x);
    return parallel::share(x, group());
  }

 private:
  int64_t width_;
  double deviation_;
  bool biases_;
};

struct Norm : Module {
  explicit Norm(const LlamaConfig& c)
      : weight(register_parameter("weight", at::ones({c.hidden_size}))), epsilon(c.rms_norm_eps) {}

  Tensor forward(const Tensor& x) const { return at::rms_norm(x, weight.sizes(), weight, epsilon); }

  Tensor weight;
  double epsilon;
};

/// The cosines and signed sines of some positions, [2, positions, size], computed in fp32.
Tensor rotations(const RotaryConfig& c, int64_t size, int64_t first, int64_t count,
                 at::Device where) {
  const auto options = at::device(where).dtype(at::kFloat);
  Tensor rates = at::pow(c.theta, at::arange(0, size, 2, options) / size).reciprocal();
  if (c.scaling == RotaryConfig::Scaling::linear) rates = rates / c.factor;
  if (c.scaling == RotaryConfig::Scaling::llama3) {
    // Only those that turn few times within the original length are slowed.
    const Tensor turns =
        rates * (static_cast<double>(c.original_max_position_embeddings) / (2 * std::numbers::pi));
    const Tensor kept =
        ((turns - c.low_freq_factor) / (c.high_freq_factor - c.low_freq_factor)).clamp(0, 1);
    rates = (1 - kept) * rates / c.factor + kept * rates;
  }
  const Tensor angles = at::arange(first, first + count, options).unsqueeze(1) * rates;
  const Tensor sines = angles.sin();
  return at::cat({angles.cos().repeat({1, 2}), at::cat({-sines, sines}, 1)}).view({2, count, size});
}

struct Attention : Sublayer {
  Attention(const LlamaConfig& c, const Group& ranks)
      : Sublayer(c, c.attention_bias, ranks),
        queries(widening("q_proj", c.num_attention_heads * c.head_dim)),
        keys(widening("k_proj", c.num_key_value_heads * c.head_dim)),
        values(widening("v_proj", c.num_key_value_heads * c.head_dim)),
        out(narrowing("o_proj", c.num_attention_heads * c.head_dim)),
        dropout(c.attention_dropout) {}

  Tensor forward(const Tensor& input, const Tensor& rotation, Past::Layer* past) {
    const Tensor x = share(input);
    const int64_t length = rotation.size(1);
    const int64_t size = rotation.size(2);
    const auto heads = [&](const Projection& projection) {
      return projection.forward(x)
          .view({x.size(0) / length, length, projection.weight.size(0) / size, size})
          .transpose(1, 2);
    };
    const auto rotated = [&](const Tensor& t) {
      const auto parts = rotation.to(t.dtype()).unbind();
      return t * parts[0] + t.roll(size / 2, -1) * parts[1];
    };
    const Tensor asked = rotated(heads(*queries));
    const Tensor offered = rotated(heads(*keys));
    return out->forward(attend(asked, offered, heads(*values),
                               {is_training() ? dropout : 0, 1 / std::sqrt(size), group()}, past));
  }

  shared_ptr<Projection> queries;
  shared_ptr<Projection> keys;
  shared_ptr<Projection> values;
  shared_ptr<Projection> out;
  double dropout;
};

struct Mlp : Sublayer {
  Mlp(const LlamaConfig& c, const Group& ranks)
      : Sublayer(c, c.mlp_bias, ranks),
        gate(widening("gate_proj", c.intermediate_size)),
        up(widening("up_proj", c.intermediate_size)),
        down(narrowing("down_proj", c.intermediate_size)) {}

  Tensor forward(const Tensor& input) {
    const Tensor x = share(input);
    const Tensor opening = at::silu(gate->forward(x));
    return down->forward(opening * up->forward(x));
  }

  shared_ptr<Projection> gate;
  shared_ptr<Projection> up;
  shared_ptr<Projection> down;
};

struct Block : Module {
  Block(const LlamaConfig& c, int64_t layer, const Group& ranks)
      : Module("Llama block " + std::to_string(layer)),
        first_norm(register_module("input_layernorm", make_shared<Norm>(c))),
        attention(register_module("self_attn", make_shared<Attention>(c, ranks))),
        second_norm(register_module("post_attention_layernorm", make_shared<Norm>(c))),
        mlp(register_module("mlp", make_shared<Mlp>(c, ranks))) {}

  Tensor forward(Tensor x, const Tensor& rotation) const {
    return run(std::move(x), rotation, nullptr);
  }

  Tensor run(Tensor x, const Tensor& rotation, Past::Layer* past) const {
    x = x + attention->forward(first_norm->forward(x), rotation, past);
    return x + mlp->forward(second_norm->forward(x));
  }

  shared_ptr<Norm> first_norm;
  shared_ptr<Attention> attention;
  shared_ptr<Norm> second_norm;
  shared_ptr<Mlp> mlp;
};

shared_ptr<parallel::VocabularyImpl> make_table(const LlamaConfig& c, int64_t padding,
                                                const Group& ranks) {
  const Tensor table = random_matrix(c.vocab_size, c.hidden_size, c.initializer_range);
  if (padding >= 0) table[padding].zero_();
  return make_shared<parallel::VocabularyImpl>(table, ranks, padding);
}

class Model final : public LanguageModel {
 public:
  Model(const LlamaConfig& c, const Group& ranks)
      : LanguageModel("Llama", c.num_hidden_layers, c.max_position_embeddings),
        rotary_(c.rotary),
        head_size_(c.head_dim) {
    const LayerSeeds seeds;
    const auto vocabulary = [&](const char* name, int64_t padding) {
      return register_module(name, seeds.make(name, [&] { return make_table(c, padding, ranks); }));
    };
    tokens_ = vocabulary("embed_tokens", c.pad_token_id);
    const auto list = register_module("layers", make_shared<Module>());
    for (int64_t layer = 0; layer < c.num_hidden_layers; ++layer) {
      const std::string name = std::to_string(layer);
      blocks_.push_back(list->register_module(
          name, seeds.make("layers." + name, [&] { return make_shared<Block>(c, layer, ranks); })));
    }
    norm_ = register_module("norm", make_shared<Norm>(c));
    head_ = c.tie_word_embeddings ? tokens_ : vocabulary("lm_head", -1);
  }

 private:
  Tensor hidden(const Tensor& inputs, Past* past) override {
    Tensor x = tokens_->forward(inputs).flatten(0, 1);
    const Tensor rotation = rotations(rotary_, head_size_, past != nullptr ? past->length : 0,
                                      inputs.size(1), x.device())
                                .to(x.dtype());
    if (recomputes() && past == nullptr)
      return norm_->forward(checkpoint_sequential(blocks_, std::nullopt, std::move(x), rotation));
    for (size_t i = 0; i < blocks_.size(); ++i)
      x = blocks_[i]->run(x, rotation, past != nullptr ? &past->layers[i] : nullptr);
    return norm_->forward(x);
  }

  RotaryConfig rotary_;
  int64_t head_size_;
  shared_ptr<parallel::VocabularyImpl> tokens_;
  std::vector<shared_ptr<Block>> blocks_;
  shared_ptr<Norm> norm_;
};

}  // namespace llama
}  // namespace

std::shared_ptr<LanguageModel> make_llama(const LlamaConfig& config, const Group& tensor_group) {
  require_splits(config, tensor_group.size());
  return std::make_shared<llama::Model>(config, tensor_group);
}

void assemble(const LlamaConfig& c, const Group& ranks, PipelineBuilder& layers) {
  using at::Tensor;
  // The rotations pass from layer to layer beside the states.
  layers.add(
      "embed_tokens", [c, ranks] { return llama::make_table(c, c.pad_token_id, ranks); },
      [c](parallel::VocabularyImpl& tokens, const Tensor& inputs) {
        require_token_ids(inputs, 0, c.max_position_embeddings);
        const Tensor x = tokens.forward(inputs).flatten(0, 1);
        return std::pair(
            x, llama::rotations(c.rotary, c.head_dim, 0, inputs.size(1), x.device()).to(x.dtype()));
      });
  for (int64_t layer = 0; layer < c.num_hidden_layers; ++layer) {
    layers.add(
        "layers." + std::to_string(layer),
        [c, layer, ranks] { return std::make_shared<llama::Block>(c, layer, ranks); },
        [](const llama::Block& block, const Tensor& x, const Tensor& rotation) {
          return std::pair(block.forward(x, rotation), rotation);
        });
  }
  layers.add(
      "norm", [c] { return std::make_shared<llama::Norm>(c); },
      [](const llama::Norm& norm, const Tensor& x, const Tensor& rotation) {
        return norm.forward(x).unflatten(0, {-1, rotation.size(1)});
      });
  layers.add(
      c.tie_word_embeddings ? "embed_tokens" : "lm_head",
      [c, ranks] { return llama::make_table(c, -1, ranks); }, run_head);
}

}  // namespace deepshard::models
