#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/model_view/model_view.h>

#include <optional>

namespace deepshard::precision {

at::ScalarType scalar_type(DataType type);

/// The 16-bit type that the config asks the model to take, if any.
std::optional<at::ScalarType> model_type(const PrecisionConfig& config);

/// Whether `data_types.keep_in_fp32_modules` covers the weight of that whole name.
bool is_kept_in_fp32(const PrecisionConfig& config, const std::string& name);

/// The type in which `owner` computes with one of its own weights.
at::ScalarType param_type(const PrecisionConfig& config, const ModelView::Module& owner,
                          const at::Tensor& weight, const std::string& name);

/// The type of an optimizer's copy of weights of this type, and of their moments.
at::ScalarType master_type(at::ScalarType weights);

}  // namespace deepshard::precision
