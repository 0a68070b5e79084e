#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/zeros.h>
#include <deepshard/deepshard.h>
#include <deepshard/models/gpt2.h>
#include <deepshard/models/layers.h>

#include <cmath>

// Activations are [tokens, width] throughout; only attention needs to know where samples end.
namespace deepshard::models {
namespace {

using at::Tensor;
using std::make_shared;
using std::shared_ptr;
using torch::nn::Module;

// Hugging Face stores GPT-2's matrices as [inputs, outputs], so the stock layers do not fit.
struct Expansion : parallel::SplitModule {
  Expansion(const Tensor& whole, int64_t pieces, const Group& ranks)
      : SplitModule(ranks),
        weight(register_split("weight", whole, {.dim = 1, .pieces = pieces})),
        bias(register_split("bias", at::zeros({whole.size(1)}), {.pieces = pieces})) {}

  Tensor forward(const Tensor& x) {
    require_replicated(x);
    return bias.addmm(parallel::share(x, group()), weight);
  }

  Tensor weight;
  Tensor bias;
};

struct Contraction : parallel::SplitModule {
  Contraction(const Tensor& whole, const Group& ranks)
      : SplitModule(ranks),
        weight(register_split("weight", whole, {.dim = 0})),
        bias(register_parameter("bias", at::zeros({whole.size(1)}))) {}

  Tensor forward(const Tensor& x) const {
    return group().size() == 1 ? bias.addmm(x, weight)
                               : parallel::sum(x.mm(weight), group()) + bias;
  }

  Tensor weight;
  Tensor bias;
};

struct Norm : Module {
  explicit Norm(const Gpt2Config& c)
      : weight(register_parameter("weight", at::ones({c.n_embd}))),
        bias(register_parameter("bias", at::zeros({c.n_embd}))),
        epsilon(c.layer_norm_epsilon) {}

  Tensor forward(const Tensor& x) const {
    return at::layer_norm(x, weight.sizes(), weight, bias, epsilon);
  }

  Tensor weight;
  Tensor bias;
  double epsilon;
};

/// Projections onto the residual stream start smaller, because two of them add up per layer.
double residual_deviation(const Gpt2Config& c) {
  return c.initializer_range / std::sqrt(2 * c.n_layer);
}

struct Attention : Module {
  Attention(const Gpt2Config& c, int64_t layer, const Group& ranks)
      : qkv(register_module(
            "c_attn", make_shared<Expansion>(
                          random_matrix(c.n_embd, 3 * c.n_embd, c.initializer_range), 3, ranks))),
        out(register_module("c_proj",
                            make_shared<Contraction>(
                                random_matrix(c.n_embd, c.n_embd, residual_deviation(c)), ranks))),
        heads(c.n_head / ranks.size()),
        dropout(c.attn_pdrop) {
    if (c.scale_attn_weights) scale /= std::sqrt(c.n_embd / c.n_head);
    if (c.scale_attn_by_inverse_layer_idx) scale /= static_cast<double>(layer + 1);
  }

  Tensor forward(const Tensor& x, int64_t samples, Past::Layer* past) const {
    const auto parts = qkv->forward(x).view({samples, x.size(0) / samples, 3, heads, -1}).unbind(2);
    return out->forward(attend(parts[0].transpose(1, 2), parts[1].transpose(1, 2),
                               parts[2].transpose(1, 2),
                               {is_training() ? dropout : 0, scale, qkv->group()}, past));
  }

  shared_ptr<Expansion> qkv;
  shared_ptr<Contraction> out;
  int64_t heads;  // this rank's
  double dropout;
  double scale = 1;
};

struct Mlp : Module {
  Mlp(const Gpt2Config& c, const Group& ranks)
      : up(register_module(
            "c_fc", make_shared<Expansion>(
                        random_matrix(c.n_embd, c.inner_width(), c.initializer_range), 1, ranks))),
        down(register_module(
            "c_proj", make_shared<Contraction>(
                          random_matrix(c.inner_width(), c.n_embd, residual_deviation(c)), ranks))),
        activation(c.activation_function) {}

  Tensor forward(const Tensor& x) const { return down->forward(activate(up->forward(x))); }

  Tensor activate(const Tensor& x) const {
    if (activation == Activation::relu) return x.relu();
    if (activation == Activation::silu) return at::silu(x);
    return at::gelu(x, activation == Activation::gelu_tanh ? "tanh" : "none");
  }

  shared_ptr<Expansion> up;
  shared_ptr<Contraction> down;
  Activation activation;
};

struct Block : Module {
  Block(const Gpt2Config& c, int64_t layer, const Group& ranks)
      : Module("GPT-2 block " + std::to_string(layer)),
        first_norm(register_module("ln_1", make_shared<Norm>(c))),
        attention(register_module("attn", make_shared<Attention>(c, layer, ranks))),
        second_norm(register_module("ln_2", make_shared<Norm>(c))),
        mlp(register_module("mlp", make_shared<Mlp>(c, ranks))),
        dropout(c.resid_pdrop) {}

  Tensor forward(Tensor x, int64_t samples) const { return run(std::move(x), samples, nullptr); }

  Tensor run(Tensor x, int64_t samples, Past::Layer* past) const {
    x = x + at::dropout(attention->forward(first_norm->forward(x), samples, past), dropout,
                        is_training());
    return x + at::dropout(mlp->forward(second_norm->forward(x)), dropout, is_training());
  }

  shared_ptr<Norm> first_norm;
  shared_ptr<Attention> attention;
  shared_ptr<Norm> second_norm;
  shared_ptr<Mlp> mlp;
  double dropout;
};

struct Places : Module {
  explicit Places(const Gpt2Config& c)
      : weight(register_parameter("weight",
                                  random_matrix(c.n_positions, c.n_embd, c.initializer_range))),
        dropout(c.embd_pdrop) {}

  /// Of [samples, length, width].
  Tensor forward(const Tensor& x, int64_t first = 0) const {
    const Tensor places = at::arange(first, first + x.size(1), x.options().dtype(at::kLong));
    return at::dropout(x + at::embedding(weight, places), dropout, is_training());
  }

  Tensor weight;
  double dropout;
};

shared_ptr<parallel::VocabularyImpl> make_table(const Gpt2Config& c, const Group& ranks) {
  return make_shared<parallel::VocabularyImpl>(
      random_matrix(c.vocab_size, c.n_embd, c.initializer_range), ranks);
}

class Gpt2 final : public LanguageModel {
 public:
  Gpt2(const Gpt2Config& c, const Group& ranks) : LanguageModel("GPT-2", c.n_layer, c.n_positions) {
    const LayerSeeds seeds;
    const auto add = [&](const char* name, const auto& make) {
      return register_module(name, seeds.make(name, make));
    };
    const auto table = [&] { return make_table(c, ranks); };
    tokens_ = add("wte", table);
    places_ = add("wpe", [&] { return make_shared<Places>(c); });
    const auto list = register_module("h", make_shared<Module>());
    for (int64_t layer = 0; layer < c.n_layer; ++layer) {
      const std::string name = std::to_string(layer);
      blocks_.push_back(list->register_module(
          name, seeds.make("h." + name, [&] { return make_shared<Block>(c, layer, ranks); })));
    }
    norm_ = register_module("ln_f", make_shared<Norm>(c));
    head_ = c.tie_word_embeddings ? tokens_ : add("lm_head", table);
  }

 private:
  Tensor hidden(const Tensor& inputs, Past* past) override {
    Tensor x = places_->forward(tokens_->forward(inputs), past != nullptr ? past->length : 0)
                   .flatten(0, 1);
    const int64_t samples = inputs.size(0);
    if (recomputes() && past == nullptr)
      return norm_->forward(checkpoint_sequential(blocks_, std::nullopt, std::move(x), samples));
    for (size_t i = 0; i < blocks_.size(); ++i)
      x = blocks_[i]->run(x, samples, past != nullptr ? &past->layers[i] : nullptr);
    return norm_->forward(x);
  }

  shared_ptr<parallel::VocabularyImpl> tokens_;
  shared_ptr<Places> places_;
  std::vector<shared_ptr<Block>> blocks_;
  shared_ptr<Norm> norm_;
};

}  // namespace

shared_ptr<LanguageModel> make_gpt2(const Gpt2Config& config, const Group& tensor_group) {
  require_splits(config, tensor_group.size());
  return make_shared<Gpt2>(config, tensor_group);
}

void assemble(const Gpt2Config& c, const Group& ranks, PipelineBuilder& layers) {
  const auto table = [c, ranks] { return make_table(c, ranks); };
  layers.add("wte", table, [c](parallel::VocabularyImpl& tokens, const Tensor& inputs) {
    require_token_ids(inputs, 0, c.n_positions);
    return tokens.forward(inputs);
  });
  layers.add("wpe", [c] { return make_shared<Places>(c); });
  for (int64_t layer = 0; layer < c.n_layer; ++layer) {
    layers.add(
        "h." + std::to_string(layer),
        [c, layer, ranks] { return make_shared<Block>(c, layer, ranks); },
        [](const Block& block, const Tensor& x) {
          return block.forward(x.flatten(0, 1), x.size(0)).view(x.sizes());
        });
  }
  layers.add("ln_f", [c] { return make_shared<Norm>(c); });
  layers.add(c.tie_word_embeddings ? "wte" : "lm_head", table, run_head);
}

}  // namespace deepshard::models
