#pragma once

#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/models/config_reader.h>

#include <cstdint>
#include <map>
#include <string>

namespace deepshard::models {

enum class Activation { gelu_tanh, gelu, relu, silu };

/// The configuration of a GPT-2. Its names and defaults follow Hugging Face's config.json.
struct Gpt2Config {
  int64_t n_layer = 12;
  int64_t n_embd = 768;
  int64_t n_head = 12;
  int64_t n_positions = 1024;
  int64_t vocab_size = 50257;
  double embd_pdrop = 0.1;
  double attn_pdrop = 0.1;
  double resid_pdrop = 0.1;
  int64_t n_inner = 0;  ///< 0 means 4 x n_embd
  Activation activation_function = Activation::gelu_tanh;
  double layer_norm_epsilon = 1e-5;
  double initializer_range = 0.02;
  bool scale_attn_weights = true;
  bool scale_attn_by_inverse_layer_idx = false;
  bool tie_word_embeddings = true;

  int64_t inner_width() const { return n_inner > 0 ? n_inner : 4 * n_embd; }
};

/// Returns the GPT-2 presets by name. They have no dropout.
const std::map<std::string, Gpt2Config>& gpt2_presets();

/// Returns the sizes that the memory estimate needs, for samples of `sequence` tokens.
engine::ModelShape shape_of(const Gpt2Config& c, int64_t sequence);

/// Returns a GPT-2 of the usual proportions with about this many parameters.
Gpt2Config gpt2_like(double parameters);

/// Returns the config as a Hugging Face config.json.
config::Json to_json(const Gpt2Config& c);
Gpt2Config read_gpt2_config(const ConfigReader& in);

/// Throws Error unless the model can be split among this many tensor-parallel ranks.
void require_splits(const Gpt2Config& c, int64_t ranks);

}  // namespace deepshard::models
