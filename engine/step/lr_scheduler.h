#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/zero/optim/optimizer.h>
#include <torch/optim/optimizer.h>

namespace deepshard::engine {

/// Computes each step's hyperparameters from the application's schedule, the config's scheduler,
/// the client optimizer or a binding's parameter groups.
class LRScheduler {
 public:
  LRScheduler(const Environment& environment, const ShardedModel& model,
              std::function<double(int64_t)> client_schedule, zero::ShardedOptimizer& optimizer);

  /// Holds one step's hyperparameters, with the learning rate multiplied by `gain`. A client
  /// optimizer has that learning rate while the guard exists, and afterwards has it without the
  /// gain.
  class LRGuard {
   public:
    /// `used` says which parameters have a gradient.
    LRGuard(const LRScheduler& schedule, int64_t step, double gain, const std::vector<bool>& used);
    ~LRGuard();
    LRGuard(const LRGuard&) = delete;
    LRGuard& operator=(const LRGuard&) = delete;

    /// Returns the learning rate of the first group.
    double lr() const { return lr_; }
    const std::vector<OptimizerConfig>& by_param() const { return by_param_; }

   private:
    double lr_ = 0;
    std::vector<OptimizerConfig> by_param_;
    std::vector<std::pair<torch::optim::OptimizerOptions*, double>> before_;
  };

 private:
  /// These fill in the options of each parameter, and return the learning rate of the first group.
  double follow_schedule(int64_t step, std::vector<OptimizerConfig>& by_param) const;
  void follow_adam_schedule(int64_t step, double muon_lr,
                            std::vector<OptimizerConfig>& by_param) const;
  double follow_groups(const std::vector<bool>& used, std::vector<OptimizerConfig>& by_param) const;

  const BindingOptions& binding_;
  const ShardedModel& model_;
  OptimizerConfig base_;
  SchedulerConfig scheduler_;
  std::function<double(int64_t)> client_schedule_;
  zero::ShardedOptimizer& optimizer_;
};

}  // namespace deepshard::engine
