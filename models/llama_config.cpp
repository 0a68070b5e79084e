#include <deepshard/common/fail.h>
#include <deepshard/models/llama_config.h>

namespace deepshard::models {
namespace {

/// Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 joins them in `rope_parameters`.
RotaryConfig read_rotary(const ConfigReader& in) {
  const std::string block = in["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  if (!in[block].is_null() && !in[block].is_object()) in.refuse(block, "an object or null");
  RotaryConfig c;
  in.only("rope_interleaved", false);
  for (const std::string& prefix : {std::string(), block + "."}) {
    in.positive(prefix + "rope_theta", c.theta);
    in.only(prefix + "partial_rotary_factor", 1);
  }
  const std::string key = block + (in[block + ".rope_type"].is_null() ? ".type" : ".rope_type");
  if (in[key] == "default" || (in[key].is_null() && in[block + ".factor"].is_null())) return c;
  if (in[key] != "linear" && in[key] != "llama3")
    in.refuse(key, "default, linear or llama3, as no other rotary variant is supported");
  c.scaling = in[key] == "linear" ? RotaryConfig::Scaling::linear : RotaryConfig::Scaling::llama3;
  const auto required = [&](const char* name) {
    std::string path = block + "." + name;
    if (in[path].is_null()) in.refuse(path, "a number above 0");
    return path;
  };
  in.positive(required("factor"), c.factor);
  if (c.scaling == RotaryConfig::Scaling::linear) return c;
  in.positive(required("low_freq_factor"), c.low_freq_factor);
  in.positive(required("high_freq_factor"), c.high_freq_factor);
  in.size(required("original_max_position_embeddings"), c.original_max_position_embeddings);
  if (c.high_freq_factor <= c.low_freq_factor)
    in.refuse(block + ".high_freq_factor", "above low_freq_factor");
  return c;
}

config::Json scaling_json(const RotaryConfig& c) {
  if (c.scaling == RotaryConfig::Scaling::none) return {};
  if (c.scaling == RotaryConfig::Scaling::linear)
    return {{"rope_type", "linear"}, {"factor", c.factor}};
  return {{"rope_type", "llama3"},
          {"factor", c.factor},
          {"low_freq_factor", c.low_freq_factor},
          {"high_freq_factor", c.high_freq_factor},
          {"original_max_position_embeddings", c.original_max_position_embeddings}};
}

}  // namespace

const std::map<std::string, LlamaConfig>& llama_presets() {
  static const std::map<std::string, LlamaConfig> presets{
      {"llama-nano", {4, 128, 4, 2, 32, 352, 64, 256, true}}};
  return presets;
}

engine::ModelShape shape_of(const LlamaConfig& c, int64_t sequence) {
  const auto real = [](int64_t size) { return static_cast<double>(size); };
  const double layers = real(c.num_hidden_layers);
  const double width = real(c.hidden_size);
  const double inner = real(c.intermediate_size);
  const double queries = real(c.num_attention_heads) * real(c.head_dim);
  const double keys = real(c.num_key_value_heads) * real(c.head_dim);
  const double table = real(c.vocab_size) * width;
  const double attention =
      c.attention_dropout > 0 ? 3 * real(c.num_attention_heads) * real(sequence) : 0;
  return {.weights = {{table, 1, true, 0},
                      {width * queries, 2 * layers, true},
                      {width * keys, 2 * layers, true},
                      {width * inner, 3 * layers, true},
                      {width, 2 * layers, false},
                      {width, 1, false, -2},
                      {table, c.tie_word_embeddings ? 0.0 : 1.0, true, -1}},
          .tied = c.tie_word_embeddings ? table : 0,
          .layers = layers,
          .front = 1,
          .width = width,
          .saved_replicated = 6 * width,
          .saved_split = 2 * queries + 2 * keys + 4 * inner,
          .attention_weights = attention,
          .repeated_heads = 2 * (queries - keys),
          .matmuls_replicated = 2 * width,
          .matmuls_split = queries + 2 * keys + 2 * inner,
          .logits = real(c.vocab_size)};
}

config::Json to_json(const LlamaConfig& c) {
  return {{"model_type", "llama"},
          {"architectures", config::Json::array({"LlamaForCausalLM"})},
          {"num_hidden_layers", c.num_hidden_layers},
          {"hidden_size", c.hidden_size},
          {"num_attention_heads", c.num_attention_heads},
          {"num_key_value_heads", c.num_key_value_heads},
          {"head_dim", c.head_dim},
          {"intermediate_size", c.intermediate_size},
          {"max_position_embeddings", c.max_position_embeddings},
          {"vocab_size", c.vocab_size},
          {"hidden_act", "silu"},
          {"tie_word_embeddings", c.tie_word_embeddings},
          {"attention_bias", c.attention_bias},
          {"mlp_bias", c.mlp_bias},
          {"attention_dropout", c.attention_dropout},
          {"rms_norm_eps", c.rms_norm_eps},
          {"initializer_range", c.initializer_range},
          {"rope_theta", c.rotary.theta},
          {"rope_scaling", scaling_json(c.rotary)},
          {"bos_token_id", nullptr},
          {"eos_token_id", nullptr}};
}

LlamaConfig read_llama_config(const ConfigReader& in) {
  LlamaConfig c;
  in.size("num_hidden_layers", c.num_hidden_layers, ConfigReader::kMostLayers);
  in.size("hidden_size", c.hidden_size);
  in.size("num_attention_heads", c.num_attention_heads);
  c.num_key_value_heads = c.num_attention_heads;
  in.size("num_key_value_heads", c.num_key_value_heads);
  c.head_dim = c.hidden_size / c.num_attention_heads;
  in.size("head_dim", c.head_dim);
  in.size("intermediate_size", c.intermediate_size);
  in.size("max_position_embeddings", c.max_position_embeddings);
  in.size("vocab_size", c.vocab_size);
  in.flag("tie_word_embeddings", c.tie_word_embeddings);
  in.flag("attention_bias", c.attention_bias);
  in.flag("mlp_bias", c.mlp_bias);
  in.fraction("attention_dropout", c.attention_dropout);
  in.fraction("rms_norm_eps", c.rms_norm_eps);
  in.fraction("initializer_range", c.initializer_range);
  if (in["hidden_act"] != "swish") in.only("hidden_act", "silu");
  c.rotary = read_rotary(in);
  if (const config::Json& pad = in["pad_token_id"]; !pad.is_null()) {
    if (!pad.is_number_integer() || pad < -c.vocab_size || pad >= c.vocab_size)
      in.refuse("pad_token_id", "a token of the vocabulary");
    c.pad_token_id = (pad.get<int64_t>() + c.vocab_size) % c.vocab_size;
  }
  if (c.num_attention_heads % c.num_key_value_heads != 0)
    in.refuse("num_key_value_heads",
              fmt::format("a divisor of the {} heads", c.num_attention_heads));
  if (c.head_dim == 0 || c.head_dim % 2 != 0)
    in.refuse("head_dim", "even; by default it is hidden_size over num_attention_heads");
  return c;
}

void require_splits(const LlamaConfig& c, int64_t ranks) {
  if (c.num_key_value_heads % ranks == 0 && c.intermediate_size % ranks == 0) return;
  fail(
      "tensor_parallel.autotp_size is {}, but must divide the model's {} key and value heads and "
      "its inner width, {}",
      ranks, c.num_key_value_heads, c.intermediate_size);
}

}  // namespace deepshard::models
