#pragma once

#include <deepshard/models/decoder.h>

namespace deepshard::models {

/// Describes a model of one of the built-in families, without allocating its parameters.
class Architecture {
 public:
  /// Reads a Hugging Face config.json, which `file` names. Throws Error, naming whatever is not
  /// supported.
  explicit Architecture(config::Json json, const std::string& file = "config.json");

  const DecoderConfig& config() const { return config_; }
  /// Returns the config.json, with all the fields that it was given.
  const config::Json& json() const { return json_; }
  /// Returns the tokens that end a text; there may be none.
  std::vector<int64_t> end_tokens() const;

  /// Adds LoRA, and freezes all other parameters. Without targets, all the blocks' linear layers
  /// get it. Throws Error for a target that is not such a layer.
  void add_lora(LoraConfig lora);
  const std::optional<LoraConfig>& lora() const { return config_.training.lora; }

  engine::ModelShape shape(int64_t sequence) const { return shape_of(config_, sequence); }
  /// Throws Error unless the model can be split among this many tensor-parallel ranks.
  void require_splits(int64_t ranks) const;
  /// Checks the sequence and expert groups too.
  void require_splits(const Config& config) const;

  /// Returns a parameter's name in Hugging Face's files.
  std::string published_name(const std::string& param) const;
  /// Returns the parameter that Hugging Face's files store under this name.
  std::string param_name(const std::string& published) const;

  /// Builds the model with random initial weights.
  std::shared_ptr<LanguageModel> make(const ModelGroups& groups) const;

 private:
  config::Json json_;
  DecoderConfig config_;
};

}  // namespace deepshard::models
