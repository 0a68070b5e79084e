#pragma once

// The module and the pipeline are made from the same layers, so their parameters have the same
// names and the same initial values.
#include <deepshard/models/decoder_config.h>
#include <deepshard/models/language_model.h>

namespace deepshard::models {

/// A callback that receives each layer once it is made, to load its weights.
using FinishLayer = std::function<void(const std::string& name, torch::nn::Module& layer)>;

/// Builds the model as one module.
std::shared_ptr<LanguageModel> make_module(const DecoderConfig& c, const ModelGroups& groups,
                                           const FinishLayer& finish);

/// Builds the model as a pipeline, balanced for samples of `sequence` tokens. Its inputs are the
/// token ids, and perhaps the lengths that `LanguageModel::loss_of_examples` takes.
std::shared_ptr<Pipeline> make_pipeline(const DecoderConfig& c, const ModelGroups& groups,
                                        int64_t sequence, const FinishLayer& finish);

/// Returns the names of the layers, in order. A tied head has the embedding's name.
std::vector<std::string> layer_names(const DecoderConfig& c);

}  // namespace deepshard::models
