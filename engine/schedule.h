#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/zero/own_optimizer.h>
#include <torch/optim/optimizer.h>

namespace deepshard::engine {

/// The rates of each update: from the program's schedule, the config's, or the program's optimizer.
class Schedule {
 public:
  /// `optimizer` may be null.
  Schedule(const Config& config, std::function<double(int64_t)> own, zero::OwnOptimizer* optimizer);

  /// The rates of one update, times a gain. That optimizer has them while this lives, and keeps
  /// them without the gain.
  class Turn {
   public:
    Turn(const Schedule& schedule, int64_t update, double gain);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    const config::Rates& rates() const { return rates_; }

   private:
    config::Rates rates_;
    std::vector<std::pair<torch::optim::OptimizerOptions*, double>> before_;
  };

 private:
  config::Rates prepare(int64_t update) const;

  OptimizerConfig base_;
  SchedulerConfig scheduler_;
  std::function<double(int64_t)> own_;
  zero::OwnOptimizer* optimizer_;
};

}  // namespace deepshard::engine
