#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/zeros.h>
#include <deepshard/deepshard.h>
#include <deepshard/models/gpt2.h>

#include <cmath>

// Activations are [tokens, width] throughout; only attention needs to know where samples end.
namespace deepshard::models {
namespace {

using at::Tensor;
using std::make_shared;
using std::shared_ptr;
using torch::nn::Module;

struct Table : Module {
  Table(int64_t rows, int64_t columns, double deviation)
      : weight(register_parameter("weight", at::empty({rows, columns}).normal_(0, deviation))) {}

  Tensor weight;
};

struct Projection : Table {
  Projection(int64_t inputs, int64_t outputs, double deviation)
      : Table(inputs, outputs, deviation), bias(register_parameter("bias", at::zeros({outputs}))) {}

  Tensor forward(const Tensor& x) const { return bias.addmm(x, weight); }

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
  Attention(const Gpt2Config& c, int64_t layer)
      : qkv(register_module("c_attn",
                            make_shared<Projection>(c.n_embd, 3 * c.n_embd, c.initializer_range))),
        out(register_module("c_proj",
                            make_shared<Projection>(c.n_embd, c.n_embd, residual_deviation(c)))),
        heads(c.n_head),
        dropout(c.attn_pdrop) {
    if (c.scale_attn_weights) scale /= std::sqrt(c.n_embd / c.n_head);
    if (c.scale_attn_by_inverse_layer_idx) scale /= static_cast<double>(layer + 1);
  }

  Tensor forward(const Tensor& x, int64_t samples) const {
    const auto parts = qkv->forward(x).view({samples, x.size(0) / samples, 3, heads, -1}).unbind(2);
    const Tensor mixed = at::scaled_dot_product_attention(
        parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2), {},
        is_training() ? dropout : 0, /*is_causal=*/true, scale);
    return out->forward(mixed.transpose(1, 2).reshape(x.sizes()));
  }

  shared_ptr<Projection> qkv;
  shared_ptr<Projection> out;
  int64_t heads;
  double dropout;
  double scale = 1;
};

struct Mlp : Module {
  explicit Mlp(const Gpt2Config& c)
      : up(register_module(
            "c_fc", make_shared<Projection>(c.n_embd, c.inner_width(), c.initializer_range))),
        down(register_module(
            "c_proj", make_shared<Projection>(c.inner_width(), c.n_embd, residual_deviation(c)))),
        activation(c.activation_function) {}

  Tensor forward(const Tensor& x) const { return down->forward(activate(up->forward(x))); }

  Tensor activate(const Tensor& x) const {
    if (activation == Activation::relu) return x.relu();
    if (activation == Activation::silu) return at::silu(x);
    return at::gelu(x, activation == Activation::gelu_tanh ? "tanh" : "none");
  }

  shared_ptr<Projection> up;
  shared_ptr<Projection> down;
  Activation activation;
};

struct Block : Module {
  Block(const Gpt2Config& c, int64_t layer)
      : Module("GPT-2 block " + std::to_string(layer)),
        first_norm(register_module("ln_1", make_shared<Norm>(c))),
        attention(register_module("attn", make_shared<Attention>(c, layer))),
        second_norm(register_module("ln_2", make_shared<Norm>(c))),
        mlp(register_module("mlp", make_shared<Mlp>(c))),
        dropout(c.resid_pdrop) {}

  Tensor forward(Tensor x, int64_t samples) const {
    x = x +
        at::dropout(attention->forward(first_norm->forward(x), samples), dropout, is_training());
    return x + at::dropout(mlp->forward(second_norm->forward(x)), dropout, is_training());
  }

  shared_ptr<Norm> first_norm;
  shared_ptr<Attention> attention;
  shared_ptr<Norm> second_norm;
  shared_ptr<Mlp> mlp;
  double dropout;
};

class Gpt2 final : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Config& c) : LanguageModel("GPT-2"), dropout_(c.embd_pdrop) {
    const auto table = [&](const char* name, int64_t rows) {
      return register_module(name, make_shared<Table>(rows, c.n_embd, c.initializer_range));
    };
    tokens_ = table("wte", c.vocab_size);
    positions_ = table("wpe", c.n_positions);
    const auto list = register_module("h", make_shared<Module>());
    for (int64_t layer = 0; layer < c.n_layer; ++layer) {
      blocks_.push_back(list->register_module(std::to_string(layer), make_shared<Block>(c, layer)));
    }
    norm_ = register_module("ln_f", make_shared<Norm>(c));
    head_ = c.tie_word_embeddings ? tokens_ : table("lm_head", c.vocab_size);
  }

  Tensor loss(const Tensor& inputs, const Tensor& targets) override {
    Tensor x = at::embedding(tokens_->weight, inputs) +
               at::embedding(positions_->weight, at::arange(inputs.size(1), inputs.options()));
    x = at::dropout(x.flatten(0, 1), dropout_, is_training());
    const int64_t samples = inputs.size(0);
    for (const auto& block : blocks_) {
      x = recomputes() ? checkpoint(block, x, samples) : block->forward(x, samples);
    }
    const Tensor logits = norm_->forward(x).mm(head_->weight.t());
    const at::ScalarType wide = c10::promoteTypes(logits.scalar_type(), at::kFloat);
    return at::cross_entropy_loss(logits.to(wide), targets.flatten());
  }

  int64_t vocabulary() const override { return tokens_->weight.size(0); }
  int64_t positions() const override { return positions_->weight.size(0); }

 private:
  shared_ptr<Table> tokens_;
  shared_ptr<Table> positions_;
  std::vector<shared_ptr<Block>> blocks_;
  shared_ptr<Norm> norm_;
  shared_ptr<Table> head_;
  double dropout_;
};

}  // namespace

shared_ptr<LanguageModel> make_gpt2(const Gpt2Config& config) { return make_shared<Gpt2>(config); }

}  // namespace deepshard::models
