#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/zero/optim/optimizer.h>
#include <torch/optim/optimizer.h>

namespace deepshard::engine {

/// Computes each step's hyperparams from the application's schedule, the config's scheduler or the
/// client optimizer.
class LRScheduler {
 public:
  LRScheduler(const Config& config, std::function<double(int64_t)> client_schedule,
              zero::ShardedOptimizer& optimizer);

  /// Holds one step's hyperparams, with the learning rate multiplied by `gain`. A client optimizer
  /// has that learning rate while the guard exists, and afterwards has it without the gain.
  class LRGuard {
   public:
    LRGuard(const LRScheduler& schedule, int64_t step, double gain);
    ~LRGuard();
    LRGuard(const LRGuard&) = delete;
    LRGuard& operator=(const LRGuard&) = delete;

    const config::Hyperparams& hyperparams() const { return hyperparams_; }

   private:
    config::Hyperparams hyperparams_;
    std::vector<std::pair<torch::optim::OptimizerOptions*, double>> before_;
  };

 private:
  config::Hyperparams prepare(int64_t step) const;

  OptimizerConfig base_;
  SchedulerConfig scheduler_;
  std::function<double(int64_t)> client_schedule_;
  zero::ShardedOptimizer& optimizer_;
};

}  // namespace deepshard::engine
