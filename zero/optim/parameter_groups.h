#pragma once

#include <deepshard/zero/params/param_list.h>

#include <vector>

namespace deepshard::zero {

/// Says how the config makes one parameter differ from the optimizer's hyperparameters.
struct ParamSettings {
  double lr_scale = 1;
  std::optional<double> weight_decay{};
};

/// Whether one of a parameter's names matches one of the wildcard patterns.
bool fits_any(const std::vector<std::string>& patterns, const std::vector<std::string>& names);

/// Throws Error if a pattern in the config matches none of the names, which is nearly always a
/// typo.
void require_matches(const std::vector<std::string>& names, const std::vector<std::string>& buffers,
                     const Config& config);

/// Returns each parameter's settings, from the first of the config's groups that matches it.
std::vector<ParamSettings> assign_groups(const ParamList& param_list, const Config& config);

}  // namespace deepshard::zero
