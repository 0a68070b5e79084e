#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/zero/optim/optimizer.h>
#include <torch/optim/optimizer.h>

namespace deepshard::engine {

/// The rates of each update: from the program's schedule, the config's, or the program's optimizer.
class LRScheduler {
 public:
  LRScheduler(const Config& config, std::function<double(int64_t)> own,
              zero::ShardedOptimizer& optimizer);

  /// The rates of one update, times a gain. That optimizer has them while this lives, and keeps
  /// them without the gain.
  class Turn {
   public:
    Turn(const LRScheduler& schedule, int64_t update, double gain);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    const config::Hyperparams& rates() const { return rates_; }

   private:
    config::Hyperparams rates_;
    std::vector<std::pair<torch::optim::OptimizerOptions*, double>> before_;
  };

 private:
  config::Hyperparams prepare(int64_t update) const;

  OptimizerConfig base_;
  SchedulerConfig scheduler_;
  std::function<double(int64_t)> own_;
  zero::ShardedOptimizer& optimizer_;
};

}  // namespace deepshard::engine
