#pragma once

#include <deepshard/engine/estimate/memory_plan.h>
#include <deepshard/models/config_reader.h>

namespace deepshard::models {

/// The settings of rotary position embeddings (RoPE). Scaling lowers their frequencies, to reach
/// longer texts.
struct RotaryConfig {
  enum class Scaling { none, linear, llama3 };

  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_max_position_embeddings = 8192;
};

/// The configuration of a Llama. Its names and defaults follow Hugging Face's config.json.
struct LlamaConfig {
  int64_t num_hidden_layers = 32;
  int64_t hidden_size = 4096;
  int64_t num_attention_heads = 32;
  int64_t num_key_value_heads = 32;
  int64_t head_dim = 128;
  int64_t intermediate_size = 11008;
  int64_t max_position_embeddings = 2048;
  int64_t vocab_size = 32000;
  bool tie_word_embeddings = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  double attention_dropout = 0;
  double rms_norm_eps = 1e-6;
  double initializer_range = 0.02;
  int64_t pad_token_id = -1;  ///< -1 for none
  RotaryConfig rotary{};
};

/// Returns the Llama presets by name.
const std::map<std::string, LlamaConfig>& llama_presets();

/// Returns the sizes that the memory estimate needs, for samples of `sequence` tokens.
engine::ModelShape shape_of(const LlamaConfig& c, int64_t sequence);

/// Returns the config as a Hugging Face config.json.
config::Json to_json(const LlamaConfig& c);
LlamaConfig read_llama_config(const ConfigReader& in);

/// Throws Error unless the model can be split among this many tensor-parallel ranks.
void require_splits(const LlamaConfig& c, int64_t ranks);

}  // namespace deepshard::models
