#pragma once

#include <deepshard/models/decoder.h>
#include <deepshard/models/gpt2_config.h>
#include <deepshard/models/language_model.h>
#include <deepshard/models/llama_config.h>
#include <deepshard/models/pipeline_builder.h>

#include <variant>

namespace deepshard::models {

/// Describes a model of one of the built-in families, without allocating its parameters.
class Architecture {
 public:
  explicit Architecture(std::variant<Gpt2Config, LlamaConfig> config) : config_(config) {}
  /// Reads a Hugging Face config.json. Throws Error, naming whatever is not supported.
  static Architecture read(const ConfigReader& in);
  static const std::map<std::string, Architecture>& presets();

  struct Sizes {
    int64_t layers;
    int64_t width;
    int64_t positions;
    int64_t vocabulary;
  };
  Sizes sizes() const;
  engine::ModelShape shape(int64_t sequence) const;
  /// Throws Error unless the model can be split among this many tensor-parallel ranks.
  void require_splits(int64_t ranks) const;

  /// Returns the model's config.json.
  config::Json json() const;
  /// Returns the tokens that end a text; there may be none.
  std::vector<int64_t> end_tokens() const;

  /// Returns a parameter's name in Hugging Face's files.
  std::string published_name(const std::string& param) const;
  /// Returns the name of the embedding's weight if the head is tied to it, and otherwise "".
  std::string tied_weight() const;

  /// Builds the model with random initial weights.
  std::shared_ptr<LanguageModel> make(const Group& tensor_group) const;
  /// Builds the model as a pipeline, balanced for samples of `sequence` tokens.
  PipelineBuilder assemble(const Group& tensor_group, int64_t sequence,
                           PipelineBuilder::Finish finish) const;

 private:
  DecoderSpec spec(const Group& tensor_group) const;

  std::variant<Gpt2Config, LlamaConfig> config_;
  config::Json special_tokens_ = config::Json::object();
};

}  // namespace deepshard::models
