#pragma once

#include <deepshard/config_schemas/config.h>

namespace deepshard::config {

struct Hyperparams {
  double lr;
  double beta1;
  double beta2;
};

/// What applied update number `update` (from 1) uses.
Hyperparams hyperparams_at(const OptimizerConfig& optimizer, const SchedulerConfig& scheduler,
                           int64_t update);

}  // namespace deepshard::config
