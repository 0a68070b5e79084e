#pragma once

#include <deepshard/zero/optim/fused_optimizer.h>

namespace deepshard::zero {

/// Implements DeepSpeed's Muon: Nesterov momentum with an orthogonalized update for the matrices,
/// and AdamW for the other parameters. The momentum is sharded like any optimizer's state.
class MuonOptimizer final : public ShardedOptimizer {
 public:
  MuonOptimizer(const FlatParams& params, const Config& config,
                storage::OffloadAllocator& allocator);

  void step(const OptimizerStep& step) override;
  bool can_unfreeze() const override { return true; }
  void unfreeze(size_t bucket) override;
  std::string_view family() const override { return "Muon"; }
  OptimizerState state() override;
  void load_state(const OptimizerStateReader& saved) override;

 private:
  /// Divides the buckets into rounds. Each has enough matrices for all ranks, but little memory.
  std::vector<std::vector<size_t>> plan_rounds() const;
  /// Advances the momentum, and returns the bucket's `owned` range of Nesterov's direction.
  at::Tensor advance(size_t bucket, const OptimizerStep& step) const;
  void apply(size_t bucket, const at::Tensor& update, const OptimizerStep& step) const;

  const FlatParams& flat_;
  storage::OffloadAllocator& allocator_;
  bool fused_;
  FusedOptimizer adam_;
  std::vector<int64_t> steps_;                          // by parameter
  std::map<size_t, storage::OffloadedTensor> momenta_;  // by bucket
};

}  // namespace deepshard::zero
