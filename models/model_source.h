#pragma once

#include <deepshard/models/architecture.h>
#include <deepshard/storage/safetensors.h>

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
  ModelSource(Architecture architecture, storage::Tensors weights, std::string origin);

  const Architecture& architecture() const { return architecture_; }
  bool has_weights() const { return !weights_file_.empty(); }
  /// Returns the stored weights, by the parameters' names.
  const storage::Tensors& weights() const { return stored_; }
  /// Returns a checksum of the stored weights, which does not depend on how files divide them.
  std::string checksum() const;

  /// Adds a new LoRA adapter, as Architecture::add_lora does.
  void add_lora(LoraConfig lora) { architecture_.add_lora(std::move(lora)); }
  /// Adds a trained adapter. Throws Error, at the latest in `build`, unless it fits the model.
  void add_adapter(const Adapter& adapter);
  /// Makes `build` cast each layer's frozen matrices as an engine would, so that the whole model is
  /// never in fp32.
  void cast_frozen_for(const PrecisionConfig& precision) { precision_ = precision; }

  /// Builds the model and loads its weights. Throws Error unless the stored weights are exactly
  /// those that the config describes.
  std::shared_ptr<LanguageModel> build(const ModelGroups& groups = {}) &&;

  /// Builds the model as a pipeline, with the checks of `build`. Each layer's weights are read when
  /// the layer is made.
  std::shared_ptr<Pipeline> build_pipeline(const ModelGroups& groups, int64_t sequence) &&;

 private:
  void take(const storage::Tensors& published);
  /// Checks that each stored tensor belongs to a layer, and returns the function that loads one.
  FinishLayer loader() &&;
  DecoderConfig config_for(const ModelGroups& groups) const;
  void load_layer(const std::string& layer, torch::nn::Module& module) const;
  /// Returns the names of the stored tensors that make up a parameter, in order.
  std::vector<std::string> stored_names(const std::string& param) const;
  void load_param(const std::string& name, const torch::nn::Module& owner, const std::string& key,
                  const at::Tensor& param) const;
  [[noreturn]] void refuse_surplus(const std::string& name) const;

  Architecture architecture_;
  std::string weights_file_;
  std::string adapter_file_;
  storage::Tensors stored_;
  storage::Tensors adapter_;
  bool mapped_ = false;
  PrecisionConfig precision_;
};

}  // namespace deepshard::models
