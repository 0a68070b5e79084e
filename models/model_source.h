#pragma once

#include <deepshard/models/architecture.h>

#include <filesystem>
#include <map>
#include <set>

namespace deepshard::models {

/// The source of a model: a preset, or a Hugging Face folder with a config.json and perhaps
/// safetensors weights.
class ModelSource {
 public:
  /// With `stored`, a folder that lacks its weights, or also has an adapter, is an error. One with
  /// no file of a trained model beside its config.json gives random weights.
  enum class Weights { stored, random };

  /// A folder wins over a preset of the same name. Throws Error, before any parameter is allocated,
  /// if a file is damaged.
  explicit ModelSource(const std::string& name, Weights weights = Weights::stored);
  /// Takes weights that are already loaded. `origin` names them in messages.
  ModelSource(Architecture architecture, std::map<std::string, at::Tensor> weights,
              std::string origin);

  const Architecture& architecture() const { return architecture_; }
  bool has_weights() const { return !weights_file_.empty(); }

  /// Builds the model and loads its weights. Throws Error unless the stored weights are exactly
  /// those that the config describes.
  std::shared_ptr<LanguageModel> build(const Group& tensor_group = {}) &&;

  /// Builds the model as a pipeline, with the checks of `build`. Each layer's weights are read when
  /// the layer is made.
  std::shared_ptr<Pipeline> build_pipeline(const Group& tensor_group, int64_t sequence) &&;

 private:
  using Names = std::set<std::string>;

  /// Returns the name under which the file stores a parameter, or "" if the file lacks it.
  std::string stored_name(const std::string& param) const;
  /// Loads a module's parameters, and returns the stored names that it has read.
  Names load_into(torch::nn::Module& module, const std::string& prefix) const;
  bool belongs_to(const std::string& stored, const std::string& layer) const;
  void refuse_surplus(const std::function<bool(const std::string&)>& is_expected) const;

  Architecture architecture_;
  std::filesystem::path weights_file_;
  std::map<std::string, at::Tensor> stored_;
  bool mapped_ = false;
};

}  // namespace deepshard::models
