#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/zero/optim/parameter_groups.h>

namespace deepshard::engine {

/// The optimizers' textbook formulas on one whole weight. It shares no arithmetic with the engine's
/// update, which `verify` holds to it.
class PlainOptimizer {
 public:
  /// `sharers` hold the other parts of a tensor-parallel weight.
  PlainOptimizer(const OptimizerConfig& config, zero::ParamSettings settings, Group sharers)
      : config_(config), settings_(settings), sharers_(std::move(sharers)) {}

  /// Returns the new weight.
  at::Tensor step(const at::Tensor& param, const at::Tensor& gradient,
                  const config::Hyperparams& rates);

 private:
  at::Tensor sgd_direction(const at::Tensor& gradient);
  at::Tensor adam_or_lamb(const at::Tensor& param, const at::Tensor& gradient,
                          const config::Hyperparams& rates, double lr);

  OptimizerConfig config_;
  zero::ParamSettings settings_;
  Group sharers_;
  at::Tensor first_;
  at::Tensor second_;
  double steps_ = 0;
};

/// The norm of a tensor whose parts the ranks of `sharers` hold.
double norm_across(const at::Tensor& part, const Group& sharers);

}  // namespace deepshard::engine
