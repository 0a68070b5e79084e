// Each family is a row of kFamilies: the defaults of its config.json, and a function that says how
// it differs from Llama.
#include <deepshard/common/text.h>
#include <deepshard/models/families.h>
#include <fmt/ranges.h>

#include <cmath>
#include <ranges>
#include <set>

namespace deepshard::models {
namespace {

using config::Json;

constexpr int64_t kMostExperts = 4096;

Activation read_activation(const ConfigReader& in, const char* key) {
  using enum Activation;
  static const std::map<Json, Activation> known{
      {"gelu_new", gelu_tanh},  {"gelu_pytorch_tanh", gelu_tanh},
      {"gelu_fast", gelu_tanh}, {"gelu", gelu},
      {"relu", relu},           {"silu", silu},
      {"swish", silu}};
  const auto found = known.find(in[key]);
  if (found == known.end()) in.refuse(key, "gelu_new, gelu_pytorch_tanh, gelu, relu or silu");
  return found->second;
}

/// Reads the keys that all families have.
void read_sizes(const ConfigReader& in, DecoderConfig& c) {
  int64_t layers = c.layers();
  in.size("num_hidden_layers", layers, ConfigReader::kMostLayers);
  c.blocks.resize(layers);
  in.size("hidden_size", c.width);
  in.size("num_attention_heads", c.heads);
  in.size("max_position_embeddings", c.positions);
  in.size("vocab_size", c.vocabulary);
  in.fraction("initializer_range", c.training.initializer_range);
  in.flag("tie_word_embeddings", c.tied);
  c.key_heads = c.heads;
  c.head_dim = c.width / c.heads;
}

void read_gpt2(const ConfigReader& in, DecoderConfig& c) {
  in.only("add_cross_attention", false);
  int64_t layers = 0;
  in.size("n_layer", layers, ConfigReader::kMostLayers);
  c.blocks.resize(layers);
  in.size("n_embd", c.width);
  in.size("n_head", c.heads);
  in.size("n_positions", c.positions);
  read_sizes(in, c);  // Transformers lets these spellings win
  if (c.width % c.heads != 0) in.refuse("n_head", fmt::format("a divisor of n_embd, {}", c.width));
  std::ranges::fill(c.blocks, DecoderConfig::Block{.rope = -1});
  c.inner = 4 * c.width;
  in.size("n_inner", c.inner);
  in.fraction("embd_pdrop", c.training.embedding_dropout);
  in.fraction("attn_pdrop", c.training.attention_dropout);
  in.fraction("resid_pdrop", c.training.residual_dropout);
  in.fraction("layer_norm_epsilon", c.norm_epsilon);
  bool scales = true;
  in.flag("scale_attn_weights", scales);
  if (scales) c.attention_scale = 1 / std::sqrt(c.head_dim);
  in.flag("scale_attn_by_inverse_layer_idx", c.scales_by_layer);
  c.activation = read_activation(in, "activation_function");
  c.norm = NormKind::layer;
  c.gated = false;
  c.transposed = c.qkv_bias = c.attention_out_bias = c.mlp_bias =
      c.training.shrinks_residual_weights = true;
  c.names = {.prefix = "transformer.",
             .embedding = "wte",
             .position_embedding = "wpe",
             .blocks = "h",
             .final_norm = "ln_f",
             .norm_before_attention = "ln_1",
             .norm_before_mlp = "ln_2",
             .attention = "attn",
             .qkv = {"c_attn"},
             .attention_out = "c_proj",
             .mlp_in = {"c_fc"},
             .mlp_out = "c_proj"};
}

/// Reads what the families with rotary embeddings share, except for those embeddings.
void read_blocks(const ConfigReader& in, DecoderConfig& c, const char* activation = "hidden_act") {
  read_sizes(in, c);
  in.size("num_key_value_heads", c.key_heads);
  if (c.heads % c.key_heads != 0)
    in.refuse("num_key_value_heads", fmt::format("a divisor of the {} heads", c.heads));
  in.size("head_dim", c.head_dim);
  in.size("intermediate_size", c.inner);
  in.fraction("attention_dropout", c.training.attention_dropout);
  in.fraction("rms_norm_eps", c.norm_epsilon);
  c.attention_scale = 1 / std::sqrt(c.head_dim);
  c.activation = read_activation(in, activation);
  if (const Json& pad = in["pad_token_id"]; !pad.is_null()) {
    if (!pad.is_number_integer() || pad < -c.vocabulary || pad >= c.vocabulary)
      in.refuse("pad_token_id", "a token of the vocabulary");
    c.training.padding_id = (pad.get<int64_t>() + c.vocabulary) % c.vocabulary;
  }
}

/// Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 joins them in `rope_parameters`.
void read_one_rope(const ConfigReader& in, DecoderConfig& c, bool is_phi3 = false) {
  const char* const block = in["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  c.ropes = {read_rope(in, {block, "rope_theta", c.head_dim, c.positions, is_phi3})};
  // Qwen's instructions add yarn to a config.json, and leave max_position_embeddings as it is.
  if (const RopeConfig& rope = c.ropes[0]; rope.scaling == RopeConfig::Scaling::yarn) {
    const double extended = rope.factor * static_cast<double>(rope.original_positions);
    c.positions = std::max(c.positions, static_cast<int64_t>(std::min(extended, 1e9)));
  }
}

void read_attention_bias(const ConfigReader& in, DecoderConfig& c) {
  in.flag("attention_bias", c.qkv_bias);
  c.attention_out_bias = c.qkv_bias;
}

bool is_on(const ConfigReader& in, const char* key) {
  bool on = false;
  in.flag(key, on);
  return on;
}

int64_t count_of(const ConfigReader& in, const char* key) {
  int64_t count = 0;
  if (in[key] != 0) in.size(key, count);
  return count;
}

/// Gives a window to the blocks that `layer_types` names, or else to those that `slides` picks.
void read_windows(const ConfigReader& in, DecoderConfig& c, int64_t window,
                  const std::function<bool(int64_t)>& slides) {
  const Json& types = in["layer_types"];
  const auto is_known = [](const Json& type) {
    return type == "full_attention" || type == "sliding_attention";
  };
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != c.layers() ||
                           !std::all_of(types.begin(), types.end(), is_known)))
    in.refuse(
        "layer_types",
        fmt::format("full_attention or sliding_attention for each of the {} layers", c.layers()));
  for (int64_t i = 0; i < c.layers(); ++i) {
    if (types.is_null() ? !slides(i) : types[i] == "full_attention") continue;
    if (window == 0)
      in.refuse("sliding_window",
                "a number that is in use, since some layers are sliding_attention");
    c.blocks[i].window = window;
  }
}

int64_t window_of(const ConfigReader& in) {
  int64_t window = 0;
  in.size("sliding_window", window);
  return window;
}

void read_llama(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_one_rope(in, c);
  read_attention_bias(in, c);
  in.flag("mlp_bias", c.mlp_bias);
}

void read_mistral(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_one_rope(in, c);
  const int64_t window = window_of(in);
  read_windows(in, c, window, [&](int64_t) { return window > 0; });
}

void read_qwen(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_one_rope(in, c);
  const int64_t window = is_on(in, "use_sliding_window") ? window_of(in) : 0;
  read_windows(in, c, window,
               [&](int64_t i) { return window > 0 && i >= count_of(in, "max_window_layers"); });
}

void read_qwen2(const ConfigReader& in, DecoderConfig& c) {
  read_qwen(in, c);
  c.qkv_bias = true;
}

void read_qwen3(const ConfigReader& in, DecoderConfig& c) {
  read_qwen(in, c);
  read_attention_bias(in, c);
  c.qk_norm = QkNorm::per_head;
}

/// Transformers adds the balancing loss only if the model returns its routers' logits.
void read_experts(const ConfigReader& in, DecoderConfig& c) {
  if (c.activation != Activation::silu) in.refuse("hidden_act", "silu, which the experts use");
  const bool is_mixtral = c.family == "Mixtral";
  in.size(is_mixtral ? "num_local_experts" : "num_experts", c.experts, kMostExperts);
  in.size(is_mixtral ? "num_experts" : "num_local_experts", c.experts, kMostExperts);
  in.size("num_experts_per_tok", c.experts_per_token, c.experts);
  if (is_on(in, "output_router_logits"))
    in.fraction("router_aux_loss_coef", c.training.aux_loss_coef);
  read_one_rope(in, c);
}

void read_mixtral(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_experts(in, c);
  c.expert_inner = c.inner;
  in.fraction("router_jitter_noise", c.training.router_jitter);
  std::ranges::fill(c.blocks, DecoderConfig::Block{.window = window_of(in), .has_experts = true});
  c.names.mixture = "block_sparse_moe";
  c.names.expert_linears = {"w1", "w3", "w2"};
}

void read_qwen3_moe(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_experts(in, c);
  read_attention_bias(in, c);
  c.qk_norm = QkNorm::per_head;
  in.size("moe_intermediate_size", c.expert_inner);
  c.normalizes_routing = is_on(in, "norm_topk_prob");
  int64_t period = 1;
  in.size("decoder_sparse_step", period);
  const Json& dense = in["mlp_only_layers"];
  if (!dense.is_null() &&
      (!dense.is_array() ||
       !std::all_of(dense.begin(), dense.end(), std::mem_fn(&Json::is_number_integer))))
    in.refuse("mlp_only_layers", "a list of layers' numbers");
  for (int64_t i = 0; i < c.layers(); ++i) {
    c.blocks[i].window = is_on(in, "use_sliding_window") ? window_of(in) : 0;
    c.blocks[i].has_experts =
        (i + 1) % period == 0 && std::count(dense.begin(), dense.end(), i) == 0;
  }
}

void read_smollm3(const ConfigReader& in, DecoderConfig& c) {
  read_llama(in, c);
  const Json& rotates = in["no_rope_layers"];  // despite its name
  const auto is_bit = [](const Json& entry) { return entry == 0 || entry == 1; };
  if (!rotates.is_null() && (!rotates.is_array() || std::ssize(rotates) < c.layers() ||
                             !std::all_of(rotates.begin(), rotates.end(), is_bit)))
    in.refuse("no_rope_layers", fmt::format("0 or 1 for each of the {} layers", c.layers()));
  int64_t interval = 1;
  in.size("no_rope_layer_interval", interval);
  for (int64_t i = 0; i < c.layers(); ++i) {
    if (rotates.is_null() ? (i + 1) % interval == 0 : rotates[i] == 0) c.blocks[i].rope = -1;
  }
  const int64_t window = is_on(in, "use_sliding_window") ? window_of(in) : 0;
  read_windows(in, c, window, [&](int64_t i) { return window > 0 && c.blocks[i].rope < 0; });
}

void read_phi3(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_one_rope(in, c, /*is_phi3=*/true);
  std::ranges::fill(c.blocks, DecoderConfig::Block{.window = window_of(in)});
  in.fraction("resid_pdrop", c.training.residual_dropout);
  c.names.qkv = {"qkv_proj"};
  c.names.mlp_in = {"gate_up_proj"};
}

void read_olmo2(const ConfigReader& in, DecoderConfig& c) {
  read_blocks(in, c);
  read_one_rope(in, c);
  read_attention_bias(in, c);
  c.qk_norm = QkNorm::whole;
  c.names = {.norm_before_attention = "",
             .norm_after_attention = "post_attention_layernorm",
             .norm_before_mlp = "",
             .norm_after_mlp = "post_feedforward_layernorm"};
}

/// Every `period`-th block has full attention.
void read_gemma(const ConfigReader& in, DecoderConfig& c, int64_t period) {
  read_blocks(in, c, "hidden_activation");
  read_attention_bias(in, c);
  read_windows(in, c, window_of(in), [&](int64_t i) { return (i + 1) % period != 0; });
  double scalar = 1;
  in.positive("query_pre_attn_scalar", scalar);
  c.attention_scale = 1 / std::sqrt(scalar);
  in.positive("final_logit_softcapping", c.logit_cap);
  c.norm = NormKind::rms_from_zero;
  c.scales_embedding = true;
  c.names = {.norm_after_attention = "post_attention_layernorm",
             .norm_before_mlp = "pre_feedforward_layernorm",
             .norm_after_mlp = "post_feedforward_layernorm"};
}

void read_gemma2(const ConfigReader& in, DecoderConfig& c) {
  read_gemma(in, c, 2);
  read_one_rope(in, c);
  in.positive("attn_logit_softcapping", c.attention_cap);
}

void read_gemma3(const ConfigReader& in, DecoderConfig& c) {
  int64_t period = 1;
  in.size("sliding_window_pattern", period);
  read_gemma(in, c, period);
  c.qk_norm = QkNorm::per_head;
  if (!in["attn_logit_softcapping"].is_null())
    in.refuse("attn_logit_softcapping", "null, as Transformers does not apply it to Gemma 3");
  const bool is_older = !in["rope_scaling"].empty();
  for (const auto& [type, settings] : in["rope_parameters"].items()) {
    if (is_older || (type != "full_attention" && type != "sliding_attention"))
      in.refuse("rope_parameters",
                "a block each for full_attention and sliding_attention, without a rope_scaling "
                "beside it");
  }
  for (const auto& [block, theta] :
       {std::pair{is_older ? "rope_scaling" : "rope_parameters.full_attention", "rope_theta"},
        {"rope_parameters.sliding_attention", "rope_local_base_freq"}})
    c.ropes.push_back(
        read_rope(in, {block, theta, c.head_dim, c.positions, false, /*is_per_layer_type=*/true}));
  for (DecoderConfig::Block& block : c.blocks) block.rope = block.window > 0 ? 1 : 0;
}

struct Family {
  std::string_view model_type;
  std::string_view name;  ///< as the names of Transformers' classes start
  void (*read)(const ConfigReader&, DecoderConfig&);
  std::array<std::string_view, 3> defaults;  ///< JSON objects, of which the later ones win
};

constexpr std::string_view kLlama =
    R"({"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32,
    "intermediate_size": 11008, "max_position_embeddings": 2048, "vocab_size": 32000, "hidden_act": "silu"})";
constexpr std::string_view kQwen =
    R"({"num_key_value_heads": 32, "intermediate_size": 22016, "vocab_size": 151936,
    "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28})";
constexpr std::string_view kGemma =
    R"({"num_hidden_layers": 26, "hidden_size": 2304, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "intermediate_size": 9216, "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096, "tie_word_embeddings": true, "pad_token_id": 0})";

constexpr std::array kFamilies{
    Family{"gpt2",
           "GPT2",
           read_gpt2,
           {R"({"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024,
        "vocab_size": 50257, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1, "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new", "tie_word_embeddings": true})"}},
    Family{"llama", "Llama", read_llama, {kLlama}},
    Family{"mistral",
           "Mistral",
           read_mistral,
           {kLlama, R"({"num_key_value_heads": 8, "intermediate_size": 14336,
        "max_position_embeddings": 131072, "sliding_window": 4096})"}},
    Family{"qwen2", "Qwen2", read_qwen2, {kLlama, kQwen}},
    Family{"qwen3", "Qwen3", read_qwen3, {kLlama, kQwen, R"({"head_dim": 128})"}},
    Family{"mixtral",
           "Mixtral",
           read_mixtral,
           {kLlama, R"({"num_key_value_heads": 8, "intermediate_size": 14336, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001})"}},
    Family{
        "qwen3_moe",
        "Qwen3Moe",
        read_qwen3_moe,
        {kLlama, kQwen, R"({"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6144,
        "num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.001})"}},
    Family{"smollm3",
           "SmolLM3",
           read_smollm3,
           {kLlama, R"({"num_hidden_layers": 36, "hidden_size": 2048,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "vocab_size": 128256,
        "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true, "pad_token_id": 128004})"}},
    Family{"phi3",
           "Phi3",
           read_phi3,
           {kLlama, R"({"hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "pad_token_id": 32000})"}},
    Family{"olmo2",
           "Olmo2",
           read_olmo2,
           {kLlama, R"({"vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1})"}},
    Family{"gemma2",
           "Gemma2",
           read_gemma2,
           {kGemma, R"({"vocab_size": 256000, "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30})"}},
    Family{"gemma3_text",
           "Gemma3",
           read_gemma3,
           {kGemma, R"({"vocab_size": 262208, "max_position_embeddings": 131072,
        "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4})"}}};

Json with_defaults(const Family& family, const Json& given) {
  // For these keys, null is a setting. For the others, it means the default.
  static const std::set<std::string> nullable{"sliding_window", "num_key_value_heads",
                                              "pad_token_id", "attn_logit_softcapping",
                                              "final_logit_softcapping"};
  Json all = Json::object();
  for (const std::string_view defaults : family.defaults) {
    if (!defaults.empty()) all.update(Json::parse(defaults));
  }
  for (const auto& [key, value] : given.items()) {
    if (!value.is_null() || nullable.contains(key)) all[key] = value;
  }
  return all;
}

/// Refuses the fields that turn any family into another model.
void refuse_other_models(const ConfigReader& in, const Family& family) {
  const auto is_own_class = [&](const Json& name) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    return lower_case(text.substr(text.rfind('.') + 1)).starts_with(lower_case(family.name));
  };
  const auto are_own_classes = [&](const Json& names) {
    return std::all_of(names.begin(), names.end(), is_own_class);
  };
  if (!are_own_classes(in["architectures"]))
    in.refuse("architectures",
              fmt::format("a class of {}; any other needs a plug-in", family.name));
  // Phi-3's folders still carry the code that Transformers has since taken over.
  Json classes = in["auto_map"];
  if (classes.is_object()) classes.erase("AutoTokenizer");
  if (!classes.empty() && (family.model_type != "phi3" || !are_own_classes(classes)))
    in.refuse("auto_map", "absent, as a model's own Python code cannot run");
  if (!in["quantization_config"].is_null())
    in.refuse("quantization_config", "absent, as quantized weights cannot be trained");
  for (const char* key : {"per_layer_config", "transformers_weights"}) {
    if (!in[key].empty()) in.refuse(key, "absent, as it is not supported");
  }
  in.only("is_causal", true);
  in.only("is_encoder_decoder", false);
  in.only("use_bidirectional_attention", false);
}

}  // namespace

DecoderConfig read_family(const std::string& file, const Json& given) {
  const ConfigReader raw(file, given);
  const auto* const family = std::ranges::find_if(
      kFamilies, [&](const Family& f) { return raw["model_type"] == f.model_type; });
  if (family == kFamilies.end())
    raw.refuse(
        "model_type",
        fmt::format("one of {}; any other architecture needs a plug-in",
                    fmt::join(kFamilies | std::views::transform(&Family::model_type), ", ")));
  refuse_other_models(raw, *family);
  DecoderConfig c;
  c.family = family->name;
  family->read({file, with_defaults(*family, given)}, c);
  return c;
}

}  // namespace deepshard::models
