#pragma once

#include <deepshard/config_schemas/config.h>

namespace deepshard::config {

/// Returns how many state tensors the optimizer keeps for each parameter.
inline int moments_of(const OptimizerConfig& optimizer) {
  switch (optimizer.type) {
    case OptimizerType::sgd:
      return optimizer.momentum == 0 ? 0 : 1;
    case OptimizerType::adagrad:
    case OptimizerType::lion:
      return 1;
    case OptimizerType::adam:
    case OptimizerType::adamw:
    case OptimizerType::lamb:
      break;
  }
  return 2;
}

}  // namespace deepshard::config
