#pragma once

#include <deepshard/common/text.h>
#include <deepshard/config_schemas/config.h>

namespace deepshard::config {

/// Returns whether Muon orthogonalizes a parameter's update, or else leaves it to Adam. This is
/// DeepSpeed's rule.
inline bool suits_muon(std::string_view name, int64_t dimensions) {
  const std::string lower = lower_case(name);
  return dimensions >= 2 && lower.find("embed") == std::string::npos &&
         lower.find("lm_head") == std::string::npos;
}

/// Returns how many state tensors the optimizer keeps for each parameter.
inline int moments_of(const OptimizerConfig& optimizer) {
  switch (optimizer.type) {
    case OptimizerType::sgd:
      return optimizer.momentum == 0 ? 0 : 1;
    case OptimizerType::adagrad:
    case OptimizerType::lion:
    case OptimizerType::muon:  // for a matrix
      return 1;
    case OptimizerType::adam:
    case OptimizerType::adamw:
    case OptimizerType::lamb:
      break;
  }
  return 2;
}

}  // namespace deepshard::config
