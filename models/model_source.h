#pragma once

#include <deepshard/models/architecture.h>

#include <filesystem>
#include <map>

namespace deepshard::models {

/// A preset, or a Hugging Face folder with a config.json and perhaps safetensors weights.
class ModelSource {
 public:
  /// A folder wins over a preset of the same name. Throws Error, before any weight is allocated, if
  /// a file is damaged.
  explicit ModelSource(const std::string& name);
  /// `origin` names the weights in messages.
  ModelSource(Architecture architecture, std::map<std::string, at::Tensor> weights,
              std::string origin);

  const Architecture& architecture() const { return architecture_; }
  bool has_weights() const { return !weights_file_.empty(); }

  /// Throws Error unless the stored weights are exactly those that the config describes.
  std::shared_ptr<LanguageModel> build(const Group& tensor_group = {}) &&;

 private:
  void load_into(LanguageModel& model);

  Architecture architecture_;
  std::filesystem::path weights_file_;
  std::map<std::string, at::Tensor> stored_;
  bool mapped_ = false;
};

}  // namespace deepshard::models
