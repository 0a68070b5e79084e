#include <deepshard/models/presets.h>

#include <algorithm>
#include <cmath>

namespace deepshard::models {

config::Json gpt2_json(const Gpt2Sizes& sizes) {
  constexpr int64_t kPublishedVocabulary = 50257;
  const config::Json end_of_text = sizes.vocabulary == kPublishedVocabulary
                                       ? config::Json(kPublishedVocabulary - 1)
                                       : config::Json();
  return {
      {"model_type", "gpt2"},           {"architectures", config::Json::array({"GPT2LMHeadModel"})},
      {"n_layer", sizes.layers},        {"n_embd", sizes.width},
      {"n_head", sizes.heads},          {"n_positions", sizes.positions},
      {"vocab_size", sizes.vocabulary}, {"embd_pdrop", sizes.dropout},
      {"attn_pdrop", sizes.dropout},    {"resid_pdrop", sizes.dropout},
      {"tie_word_embeddings", true},    {"bos_token_id", end_of_text},
      {"eos_token_id", end_of_text}};
}

config::Json gpt2_like(double parameters) {
  // Published models are about 128 times as wide as they are deep.
  const double width = 64 * std::max(1.0, std::round(std::cbrt(parameters * 128 / 12) / 64));
  const double vocabulary = std::clamp(std::floor(parameters / 3 / width), 1.0, 50257.0);
  const double body = std::max(0.0, parameters - (vocabulary + 1024) * width);
  const double layers = std::max(1.0, std::round(body / 12 / width / width));
  const double inner =
      std::max(1.0, std::round((body / layers - (4 * width + 9) * width) / (2 * width + 1)));
  const auto as_int = [](double size) { return static_cast<int64_t>(size); };
  config::Json json =
      gpt2_json({as_int(layers), as_int(width), as_int(width / 64), 1024, as_int(vocabulary)});
  json["n_inner"] = as_int(inner);
  return json;
}

const std::map<std::string, config::Json>& presets() {
  static const std::map<std::string, config::Json> all{
      {"gpt2-nano", gpt2_json({4, 128, 4, 64, 256})},
      {"gpt2-mini", gpt2_json({6, 384, 6, 256, 256})},
      {"gpt2", gpt2_json({12, 768, 12, 1024, 50257})},
      {"gpt2-medium", gpt2_json({24, 1024, 16, 1024, 50257})},
      {"gpt2-large", gpt2_json({36, 1280, 20, 1024, 50257})},
      {"gpt2-xl", gpt2_json({48, 1600, 25, 1024, 50257})},
      {"llama-nano",
       config::Json::parse(R"({"model_type": "llama", "architectures": ["LlamaForCausalLM"],
          "num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2,
          "intermediate_size": 352, "max_position_embeddings": 64, "vocab_size": 256, "tie_word_embeddings": true,
          "bos_token_id": null, "eos_token_id": null})")},
      {"mixtral-nano",
       config::Json::parse(R"({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"],
          "num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2,
          "intermediate_size": 176, "max_position_embeddings": 64, "vocab_size": 256, "tie_word_embeddings": true,
          "num_local_experts": 8, "output_router_logits": true, "router_aux_loss_coef": 0.02,
          "bos_token_id": null, "eos_token_id": null})")}};
  return all;
}

}  // namespace deepshard::models
