#pragma once

#include <deepshard/zero/params/param_list.h>

#include <vector>

namespace deepshard::zero {

struct ParamSettings {
  double lr_scale = 1;
  double weight_decay = 0;
};

/// Whether one of a weight's names fits one of the wildcard patterns.
bool fits_any(const std::vector<std::string>& patterns, const std::vector<std::string>& names);

/// Throws Error if a pattern of the config fits none of the weights' names, which is nearly always
/// a typo.
void require_matches(const std::vector<std::string>& names, const std::vector<std::string>& buffers,
                     const Config& config);

/// By weight.
std::vector<ParamSettings> assign_groups(const ParamList& param_list, const Config& config);

}  // namespace deepshard::zero
