#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/silu.h>
#include <deepshard/models/llama.h>

#include <cmath>
#include <numbers>

namespace deepshard::models {
namespace {
namespace llama {

using at::Tensor;
using parallel::ParallelLinear;
using std::make_shared;
using std::shared_ptr;

shared_ptr<ParallelLinear> column_linear(const LlamaConfig& c, int64_t outputs, bool has_bias,
                                         const Group& ranks) {
  return random_linear(c.hidden_size, outputs, c.initializer_range, has_bias, ranks,
                       {ParallelLinear::Layout::outputs});
}

shared_ptr<ParallelLinear> row_linear(const LlamaConfig& c, int64_t inputs, bool has_bias,
                                      const Group& ranks) {
  return random_linear(inputs, c.hidden_size, c.initializer_range, has_bias, ranks,
                       {ParallelLinear::Layout::inputs});
}

shared_ptr<Norm> make_norm(const LlamaConfig& c) {
  return make_shared<Norm>(Norm::rms, c.hidden_size, c.rms_norm_eps);
}

/// Returns the cosines and signed sines of `count` positions, [2, positions, size], computed in
/// fp32.
Tensor rope_cos_sin(const RotaryConfig& c, int64_t size, int64_t first, int64_t count,
                    at::Device where) {
  const auto options = at::device(where).dtype(at::kFloat);
  Tensor frequencies = at::pow(c.theta, at::arange(0, size, 2, options) / size).reciprocal();
  if (c.scaling == RotaryConfig::Scaling::linear) frequencies = frequencies / c.factor;
  if (c.scaling == RotaryConfig::Scaling::llama3) {
    // Only the frequencies that turn few times within the original length are slowed.
    const Tensor turns = frequencies * (static_cast<double>(c.original_max_position_embeddings) /
                                        (2 * std::numbers::pi));
    const Tensor kept =
        ((turns - c.low_freq_factor) / (c.high_freq_factor - c.low_freq_factor)).clamp(0, 1);
    frequencies = (1 - kept) * frequencies / c.factor + kept * frequencies;
  }
  const Tensor angles = at::arange(first, first + count, options).unsqueeze(1) * frequencies;
  const Tensor sines = angles.sin();
  return at::cat({angles.cos().repeat({1, 2}), at::cat({-sines, sines}, 1)}).view({2, count, size});
}

struct Attention : torch::nn::Module {
  Attention(const LlamaConfig& c, const Group& ranks) : dropout(c.attention_dropout) {
    const int64_t queries = c.num_attention_heads * c.head_dim;
    const int64_t keys = c.num_key_value_heads * c.head_dim;
    q_proj = register_module("q_proj", column_linear(c, queries, c.attention_bias, ranks));
    k_proj = register_module("k_proj", column_linear(c, keys, c.attention_bias, ranks));
    v_proj = register_module("v_proj", column_linear(c, keys, c.attention_bias, ranks));
    o_proj = register_module("o_proj", row_linear(c, queries, c.attention_bias, ranks));
  }

  Tensor forward(const Tensor& input, const Tensor& rope, KVCache::Layer* cache) const {
    const Tensor x = q_proj->share_input(input);
    const int64_t length = rope.size(1);
    const int64_t size = rope.size(2);
    const auto heads = [&](const ParallelLinear& projection) {
      return projection.multiply(x)
          .view({x.size(0) / length, length, projection.weight.size(0) / size, size})
          .transpose(1, 2);
    };
    const auto rotated = [&](const Tensor& t) {
      const auto parts = rope.to(t.dtype()).unbind();
      return t * parts[0] + t.roll(size / 2, -1) * parts[1];
    };
    const Tensor q = rotated(heads(*q_proj));
    const Tensor k = rotated(heads(*k_proj));
    return o_proj->forward(
        attend(q, k, heads(*v_proj),
               {is_training() ? dropout : 0, 1 / std::sqrt(size), q_proj->group()}, cache));
  }

  shared_ptr<ParallelLinear> q_proj;
  shared_ptr<ParallelLinear> k_proj;
  shared_ptr<ParallelLinear> v_proj;
  shared_ptr<ParallelLinear> o_proj;
  double dropout;
};

struct Mlp : torch::nn::Module {
  Mlp(const LlamaConfig& c, const Group& ranks)
      : gate_proj(
            register_module("gate_proj", column_linear(c, c.intermediate_size, c.mlp_bias, ranks))),
        up_proj(
            register_module("up_proj", column_linear(c, c.intermediate_size, c.mlp_bias, ranks))),
        down_proj(
            register_module("down_proj", row_linear(c, c.intermediate_size, c.mlp_bias, ranks))) {}

  Tensor forward(const Tensor& input) const {
    const Tensor x = gate_proj->share_input(input);
    const Tensor gate = at::silu(gate_proj->multiply(x));
    return down_proj->forward(gate * up_proj->multiply(x));
  }

  shared_ptr<ParallelLinear> gate_proj;
  shared_ptr<ParallelLinear> up_proj;
  shared_ptr<ParallelLinear> down_proj;
};

struct Block : DecoderBlock {
  Block(const LlamaConfig& c, int64_t layer, const Group& ranks)
      : DecoderBlock("Llama block " + std::to_string(layer)),
        first_norm(register_module("input_layernorm", make_norm(c))),
        attention(register_module("self_attn", make_shared<Attention>(c, ranks))),
        second_norm(register_module("post_attention_layernorm", make_norm(c))),
        mlp(register_module("mlp", make_shared<Mlp>(c, ranks))) {}

  Tensor run(Tensor x, int64_t /*samples*/, const Tensor& rope,
             KVCache::Layer* cache) const override {
    x = x + attention->forward(first_norm->forward(x), rope, cache);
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

}  // namespace llama
}  // namespace

DecoderSpec decoder_spec(const LlamaConfig& config, const Group& ranks) {
  const auto rope = [config](int64_t first, int64_t count, at::Device where) {
    return llama::rope_cos_sin(config.rotary, config.head_dim, first, count, where);
  };
  return {.family = "Llama",
          .prefix = "model.",
          .positions = config.max_position_embeddings,
          .embedding = {"embed_tokens",
                        [config, ranks] {
                          return llama::make_table(config, config.pad_token_id, ranks);
                        }},
          .rope = rope,
          .blocks_name = "layers",
          .blocks = config.num_hidden_layers,
          .make_block = [config, ranks](
                            int64_t i) { return std::make_shared<llama::Block>(config, i, ranks); },
          .norm = {"norm", [config] { return llama::make_norm(config); }},
          .head = {config.tie_word_embeddings ? "embed_tokens" : "lm_head",
                   [config, ranks] { return llama::make_table(config, -1, ranks); }}};
}

}  // namespace deepshard::models
