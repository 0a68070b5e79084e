#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/model_view/model_view.h>

#include <optional>

namespace deepshard::precision {

at::ScalarType scalar_type(DataType type);

/// Returns the 16-bit type that the config asks the model to take, if any.
std::optional<at::ScalarType> model_type(const PrecisionConfig& config);

/// Whether `data_types.keep_in_fp32_modules` covers the parameter with this full name.
bool is_kept_in_fp32(const PrecisionConfig& config, const std::string& name);

/// Returns the type in which the module `owner` computes with one of its direct parameters.
at::ScalarType param_type(const PrecisionConfig& config, const ModelView::Module& owner,
                          const at::Tensor& param, const std::string& name);

/// Returns the type of the master weights and the moments for parameters of this type.
at::ScalarType master_type(at::ScalarType type);

}  // namespace deepshard::precision
