#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/model_view/shard_spec.h>
#include <deepshard/zero/optim/parameter_groups.h>

namespace deepshard::engine {

/// Applies the optimizers' textbook formulas to one full parameter. It shares no arithmetic with
/// the engine's update, which `verify` compares with it.
class PlainOptimizer {
 public:
  /// The ranks of `shard_group` hold the other shards of a split parameter, as `shard` says.
  PlainOptimizer(Group shard_group, ShardSpec shard, bool uses_muon)
      : shard_group_(std::move(shard_group)), shard_(std::move(shard)), uses_muon_(uses_muon) {}

  /// Returns the parameter's new value.
  at::Tensor step(const at::Tensor& param, const at::Tensor& gradient,
                  const OptimizerConfig& options);

 private:
  at::Tensor sgd_direction(const at::Tensor& gradient, const OptimizerConfig& options);
  at::Tensor muon_direction(const at::Tensor& gradient, double beta);
  at::Tensor adam_or_lamb(const at::Tensor& param, const at::Tensor& gradient,
                          const OptimizerConfig& options);

  Group shard_group_;
  ShardSpec shard_;
  bool uses_muon_;
  at::Tensor first_;
  at::Tensor second_;
  double steps_ = 0;
};

/// Collective. Returns the norm of a tensor that is sharded over `shard_group`.
double norm_across(const at::Tensor& part, const Group& shard_group);

}  // namespace deepshard::engine
