#include <ATen/ops/dropout.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <deepshard/models/gpt2.h>

#include <cmath>

namespace deepshard::models {
namespace {
namespace gpt2 {

using at::Tensor;
using parallel::ParallelLinear;
using std::make_shared;
using std::shared_ptr;

// Hugging Face stores GPT-2's matrices as [inputs, outputs].
shared_ptr<ParallelLinear> column_linear(const Gpt2Config& c, int64_t outputs, int64_t pieces,
                                         const Group& ranks) {
  return random_linear(
      c.n_embd, outputs, c.initializer_range, true, ranks,
      {.split = ParallelLinear::Layout::outputs, .transposed = true, .pieces = pieces});
}

/// Projections onto the residual stream start smaller, because two of them add up per layer.
shared_ptr<ParallelLinear> row_linear(const Gpt2Config& c, int64_t inputs, const Group& ranks) {
  return random_linear(inputs, c.n_embd, c.initializer_range / std::sqrt(2 * c.n_layer), true,
                       ranks, {.split = ParallelLinear::Layout::inputs, .transposed = true});
}

shared_ptr<Norm> make_norm(const Gpt2Config& c) {
  return make_shared<Norm>(Norm::layer, c.n_embd, c.layer_norm_epsilon);
}

struct Attention : torch::nn::Module {
  Attention(const Gpt2Config& c, int64_t layer, const Group& ranks)
      : qkv(register_module("c_attn", column_linear(c, 3 * c.n_embd, 3, ranks))),
        out(register_module("c_proj", row_linear(c, c.n_embd, ranks))),
        heads(c.n_head / ranks.size()),
        dropout(c.attn_pdrop) {
    if (c.scale_attn_weights) scale /= std::sqrt(c.n_embd / c.n_head);
    if (c.scale_attn_by_inverse_layer_idx) scale /= static_cast<double>(layer + 1);
  }

  Tensor forward(const Tensor& x, int64_t samples, KVCache::Layer* cache) const {
    const auto parts = qkv->forward(x).view({samples, x.size(0) / samples, 3, heads, -1}).unbind(2);
    return out->forward(attend(parts[0].transpose(1, 2), parts[1].transpose(1, 2),
                               parts[2].transpose(1, 2),
                               {is_training() ? dropout : 0, scale, qkv->group()}, cache));
  }

  shared_ptr<ParallelLinear> qkv;
  shared_ptr<ParallelLinear> out;
  int64_t heads;  // this rank's
  double dropout;
  double scale = 1;
};

struct Mlp : torch::nn::Module {
  Mlp(const Gpt2Config& c, const Group& ranks)
      : up(register_module("c_fc", column_linear(c, c.inner_width(), 1, ranks))),
        down(register_module("c_proj", row_linear(c, c.inner_width(), ranks))),
        activation(c.activation_function) {}

  Tensor forward(const Tensor& x) const { return down->forward(activate(up->forward(x))); }

  Tensor activate(const Tensor& x) const {
    if (activation == Activation::relu) return x.relu();
    if (activation == Activation::silu) return at::silu(x);
    return at::gelu(x, activation == Activation::gelu_tanh ? "tanh" : "none");
  }

  shared_ptr<ParallelLinear> up;
  shared_ptr<ParallelLinear> down;
  Activation activation;
};

struct Block : DecoderBlock {
  Block(const Gpt2Config& c, int64_t layer, const Group& ranks)
      : DecoderBlock("GPT-2 block " + std::to_string(layer)),
        first_norm(register_module("ln_1", make_norm(c))),
        attention(register_module("attn", make_shared<Attention>(c, layer, ranks))),
        second_norm(register_module("ln_2", make_norm(c))),
        mlp(register_module("mlp", make_shared<Mlp>(c, ranks))),
        dropout(c.resid_pdrop) {}

  Tensor run(Tensor x, int64_t samples, const Tensor& /*rope*/,
             KVCache::Layer* cache) const override {
    x = x + at::dropout(attention->forward(first_norm->forward(x), samples, cache), dropout,
                        is_training());
    return x + at::dropout(mlp->forward(second_norm->forward(x)), dropout, is_training());
  }

  shared_ptr<Norm> first_norm;
  shared_ptr<Attention> attention;
  shared_ptr<Norm> second_norm;
  shared_ptr<Mlp> mlp;
  double dropout;
};

}  // namespace gpt2
}  // namespace

DecoderSpec decoder_spec(const Gpt2Config& config, const Group& ranks) {
  const auto table = [c = config, ranks] {
    return std::make_shared<parallel::VocabularyImpl>(
        random_matrix(c.vocab_size, c.n_embd, c.initializer_range), ranks);
  };
  const auto positions = [c = config] {
    return std::make_shared<PositionEmbedding>(
        random_matrix(c.n_positions, c.n_embd, c.initializer_range), c.embd_pdrop);
  };
  return {.family = "GPT-2",
          .prefix = "transformer.",
          .positions = config.n_positions,
          .embedding = {"wte", table},
          .position_embedding = {{"wpe", positions}},
          .blocks_name = "h",
          .blocks = config.n_layer,
          .make_block = [config, ranks](
                            int64_t i) { return std::make_shared<gpt2::Block>(config, i, ranks); },
          .norm = {"ln_f", [config] { return gpt2::make_norm(config); }},
          .head = {config.tie_word_embeddings ? "wte" : "lm_head", table}};
}

}  // namespace deepshard::models
