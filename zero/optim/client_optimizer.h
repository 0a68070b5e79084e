#pragma once

#include <deepshard/zero/optim/external_optimizer.h>
#include <deepshard/zero/optim/loaded_lr.h>
#include <deepshard/zero/optim/optimizer.h>
#include <deepshard/zero/optim/optimizer_factory.h>

namespace deepshard::zero {

/// Runs the application's torch::optim optimizer on this rank's part of each parameter.
class ClientOptimizer final : public ShardedOptimizer {
 public:
  /// Throws Error if the optimizer would give other results on shards than on full parameters.
  ClientOptimizer(const FlatParams& params, const OptimizerFactory& factory);

  void step(const OptimizerStep& step) override;

  bool can_unfreeze() const override { return false; }
  void unfreeze(size_t bucket) override;

  // These four are defined in client_state.cpp.
  std::string_view family() const override;
  std::string archive_layout() const override;
  OptimizerState state() override;
  void load_state(const OptimizerStateReader& saved) override;

  torch::optim::Optimizer* client() const override { return optimizer_.get(); }
  void set_lr(double lr) override;
  bool undo_repeated_decay() override;

 private:
  struct Part {
    size_t param;
    Range range;  ///< within the bucket's owned range
    at::Tensor parameter;
  };

  OptimizerState::OfParam state_of(const Part& part, size_t group) const;
  void load_param(const Part& part, size_t group, const OptimizerStateReader& saved) const;
  std::string archive() const;
  /// Returns null unless the optimizer is an ExternalOptimizer.
  ExternalOptimizer* external() const { return dynamic_cast<ExternalOptimizer*>(optimizer_.get()); }
  at::Tensor shaped(const Part& part, const at::Tensor& owned) const;

  const FlatParams& flat_;
  bool full_;  // no parameter is sharded
  std::vector<Part> parts_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  std::vector<double> initial_lrs_;
  std::vector<LoadedLr> loaded_lrs_;  // until the next step
};

}  // namespace deepshard::zero
