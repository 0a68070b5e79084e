#pragma once

#include <deepshard/models/decoder.h>
#include <deepshard/models/gpt2_config.h>
#include <deepshard/models/language_model.h>
#include <deepshard/models/llama_config.h>
#include <deepshard/models/pipeline_builder.h>

#include <variant>

namespace deepshard::models {

/// A model of any of the built-in families, without its weights.
class Architecture {
 public:
  explicit Architecture(std::variant<Gpt2Config, LlamaConfig> config) : config_(config) {}
  /// Throws Error, naming whatever is not supported.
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
  /// Throws Error unless so many tensor-parallel ranks can share it.
  void require_splits(int64_t ranks) const;

  /// Its config.json.
  config::Json json() const;
  /// The tokens that end a text; there may be none.
  std::vector<int64_t> end_tokens() const;

  /// A weight's name in Hugging Face's files.
  std::string published_name(const std::string& weight) const;
  /// The name of the embedding, if the head is tied to it; else empty.
  std::string tied_weight() const;

  /// With random weights.
  std::shared_ptr<LanguageModel> make(const Group& tensor_group) const;
  /// As a pipeline, balanced for samples of that length.
  PipelineBuilder assemble(const Group& tensor_group, int64_t sequence,
                           PipelineBuilder::Finish finish) const;

 private:
  DecoderSpec spec(const Group& tensor_group) const;

  std::variant<Gpt2Config, LlamaConfig> config_;
  config::Json special_tokens_ = config::Json::object();
};

}  // namespace deepshard::models
