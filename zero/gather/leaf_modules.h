#pragma once

#include <deepshard/model_view/model_view.h>
#include <deepshard/zero/params/flat_params.h>

namespace deepshard::zero {

/// Finds the modules of a model that `zero_optimization.leaf_module` names.
struct LeafModules {
  LeafModules(const ModelView& model, const LeafModuleConfig& config, const FlatParams& params);

  /// Lists the gathered buckets of each outermost leaf module that has any.
  std::vector<std::vector<size_t>> buckets;
  std::vector<std::string> matched;  ///< the config's entries that fit a module
};

}  // namespace deepshard::zero
