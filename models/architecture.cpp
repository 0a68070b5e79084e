#include <deepshard/models/architecture.h>
#include <deepshard/models/gpt2.h>
#include <deepshard/models/llama.h>

namespace deepshard::models {

Architecture Architecture::read(const ConfigReader& in) {
  if (in["model_type"] != "gpt2" && in["model_type"] != "llama")
    in.refuse("model_type", R"("gpt2" or "llama"; any other architecture needs a plug-in)");
  if (!in["quantization_config"].is_null())
    in.refuse("quantization_config", "absent, as quantized weights cannot be trained");
  if (!in["auto_map"].is_null())
    in.refuse("auto_map", "absent, as a model's own Python code cannot run");
  in.only("is_causal", true);
  in.only("use_bidirectional_attention", false);
  for (const config::Json& name : in["architectures"]) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    if (!text.starts_with("GPT2") && !text.starts_with("Llama") && !text.starts_with("LLaMA"))
      in.refuse("architectures", "of GPT-2 or Llama; any other needs a plug-in");
  }
  Architecture read = in["model_type"] == "gpt2" ? Architecture(read_gpt2_config(in))
                                                 : Architecture(read_llama_config(in));
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (!std::all_of(in[key].begin(), in[key].end(), std::mem_fn(&config::Json::is_number)))
      in.refuse(key, "a token id, or a list of them");
    if (!in[key].is_null()) read.special_tokens_[key] = in[key];
  }
  return read;
}

const std::map<std::string, Architecture>& Architecture::presets() {
  static const auto all = [] {
    std::map<std::string, Architecture> presets;
    for (const auto& [name, config] : gpt2_presets()) presets.emplace(name, config);
    for (const auto& [name, config] : llama_presets()) presets.emplace(name, config);
    return presets;
  }();
  return all;
}

Architecture::Sizes Architecture::sizes() const {
  if (const auto* c = std::get_if<Gpt2Config>(&config_))
    return {c->n_layer, c->n_embd, c->n_positions, c->vocab_size};
  const auto& c = std::get<LlamaConfig>(config_);
  return {c.num_hidden_layers, c.hidden_size, c.max_position_embeddings, c.vocab_size};
}

engine::ModelShape Architecture::shape(int64_t sequence) const {
  return std::visit([&](const auto& c) { return shape_of(c, sequence); }, config_);
}

void Architecture::require_splits(int64_t ranks) const {
  std::visit([&](const auto& c) { models::require_splits(c, ranks); }, config_);
}

config::Json Architecture::json() const {
  config::Json all = std::visit([](const auto& c) { return models::to_json(c); }, config_);
  all.update(special_tokens_);
  return all;
}

std::vector<int64_t> Architecture::end_tokens() const {
  std::vector<int64_t> tokens;
  // A number reads as a list of one. Small models often keep a default from beyond their
  // vocabulary.
  const config::Json given = json()["eos_token_id"];
  for (const config::Json& token : given) {
    if (token.is_number_integer() && token >= 0 && token < sizes().vocabulary)
      tokens.push_back(token);
  }
  return tokens;
}

std::string Architecture::published_name(const std::string& param) const {
  return param.starts_with("lm_head.") ? param : spec({}).prefix + param;
}

std::string Architecture::tied_weight() const {
  const DecoderSpec layers = spec({});
  return layers.head.name == layers.embedding.name ? layers.embedding.name + ".weight" : "";
}

std::shared_ptr<LanguageModel> Architecture::make(const Group& tensor_group) const {
  require_splits(tensor_group.size());
  return make_module(spec(tensor_group));
}

PipelineBuilder Architecture::assemble(const Group& tensor_group, int64_t sequence,
                                       PipelineBuilder::Finish finish) const {
  require_splits(tensor_group.size());
  PipelineBuilder layers(shape(sequence).costs(sequence), std::move(finish));
  add_pipeline_layers(spec(tensor_group), layers);
  return layers;
}

DecoderSpec Architecture::spec(const Group& tensor_group) const {
  return std::visit([&](const auto& c) { return decoder_spec(c, tensor_group); }, config_);
}

}  // namespace deepshard::models
