#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/models/gpt2_config.h>
#include <deepshard/models/language_model.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>

namespace deepshard::models {

/// A preset, or a Hugging Face folder with a config.json and perhaps safetensors weights.
class ModelSource {
 public:
  /// A folder wins over a preset of the same name. Throws Error, before any weight is allocated, if
  /// a file is damaged.
  explicit ModelSource(const std::string& name);

  const Gpt2Config& config() const { return config_; }
  bool has_weights() const { return !weights_file_.empty(); }
  bool has_tokenizer() const { return has_tokenizer_; }

  /// Throws Error unless the stored weights are exactly those that the config describes.
  std::shared_ptr<LanguageModel> build(const Group& tensor_group = {}) &&;

 private:
  void open_folder(const std::filesystem::path& folder);
  void load_into(LanguageModel& model);

  Gpt2Config config_;
  std::filesystem::path weights_file_;
  std::map<std::string, at::Tensor> stored_;
  bool has_tokenizer_ = false;
};

}  // namespace deepshard::models
