#pragma once

#include <deepshard/config_schemas/config.h>
#include <torch/nn/module.h>

#include <optional>

namespace deepshard::precision {

at::ScalarType scalar_type(DataType type);

/// The 16-bit type that the config asks the model to take, if any.
std::optional<at::ScalarType> model_type(const PrecisionConfig& config);

/// The type in which `owner` computes with one of its own weights.
at::ScalarType weight_type(const PrecisionConfig& config, const torch::nn::Module& owner,
                           const at::Tensor& weight);

/// The type of an optimizer's copy of weights of this type, and of their moments.
at::ScalarType master_type(at::ScalarType weights);

/// The type for floating inputs: that 16-bit type, else the one type that all the model's floating
/// weights have, if there is one.
std::optional<at::ScalarType> input_type(const PrecisionConfig& config,
                                         const torch::nn::Module& model);

}  // namespace deepshard::precision
