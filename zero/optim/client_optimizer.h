#pragma once

#include <deepshard/zero/optim/loaded_lr.h>
#include <deepshard/zero/optim/optimizer.h>
#include <deepshard/zero/optim/optimizer_factory.h>

namespace deepshard::zero {

/// The program's torch::optim optimizer, working on this rank's part of each weight.
class ClientOptimizer final : public ShardedOptimizer {
 public:
  /// Throws Error if parts would not give the result of whole weights.
  ClientOptimizer(const FlatParams& params, const OptimizerFactory& factory);

  void step(const OptimizerStep& step) override;

  bool can_unfreeze() const override { return false; }
  void unfreeze(size_t bucket) override;

  // client_state.cpp has these four.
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
    size_t group = 0;
  };

  OptimizerState::OfParam state_of(const Part& part) const;
  void load_param(const Part& part, const OptimizerStateReader& saved) const;
  std::string archive() const;
  at::Tensor shaped(const Part& part, const at::Tensor& owned) const;

  const FlatParams& flat_;
  bool full_;  // no weight is divided
  std::vector<Part> parts_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  std::vector<double> first_rates_;
  std::vector<LoadedLr> loaded_rates_;  // until the next update
};

}  // namespace deepshard::zero
