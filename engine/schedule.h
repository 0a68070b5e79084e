#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/zero/own_optimizer.h>

namespace deepshard::engine {

/// The rates of each update: from the program's schedule, the config's, or the program's optimizer.
class Schedule {
 public:
  /// `optimizer` may be null.
  Schedule(const Config& config, std::function<double(int64_t)> own, zero::OwnOptimizer* optimizer);

  /// Also gives that optimizer its rate.
  config::Rates prepare(int64_t update) const;

 private:
  OptimizerConfig base_;
  SchedulerConfig scheduler_;
  std::function<double(int64_t)> own_;
  zero::OwnOptimizer* optimizer_;
};

}  // namespace deepshard::engine
