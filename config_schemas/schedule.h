#pragma once

#include <deepshard/config_schemas/config.h>

namespace deepshard::config {

/// The hyperparameters that a schedule can change.
struct Hyperparams {
  double lr;
  double beta1;
  double beta2;
};

/// Returns the hyperparameters of optimizer step `step`, which counts the applied steps from 1.
Hyperparams hyperparams_at(const OptimizerConfig& optimizer, const SchedulerConfig& scheduler,
                           int64_t step);

}  // namespace deepshard::config
