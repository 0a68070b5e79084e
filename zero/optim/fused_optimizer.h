#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/kernels/optimizer.h>
#include <deepshard/zero/optim/optimizer.h>
#include <deepshard/zero/optim/parameter_groups.h>

#include <array>
#include <vector>

namespace deepshard::zero {

/// Implements the optimizers that the config can name, with state for the elements that this rank
/// owns.
class FusedOptimizer final : public ShardedOptimizer {
 public:
  /// `kind` decides the rule and the state. Each step brings its own hyperparameters.
  FusedOptimizer(const FlatParams& params, const OptimizerConfig& kind, const Config& config,
                 storage::OffloadAllocator& allocator);

  void step(const OptimizerStep& step) override;
  bool supports_device_skip() const override;
  void undo_step_count(const std::vector<bool>& used) override;

  bool can_unfreeze() const override { return true; }
  void unfreeze(size_t bucket) override;

  std::string_view family() const override;
  OptimizerState state() override;
  void load_state(const OptimizerStateReader& saved) override;

 private:
  struct Moment {
    std::string name;
    double initial;
    const storage::OffloadedTensor& values;
  };
  using Plan = std::vector<std::optional<kernels::Coefficients<double>>>;  // by parameter
  struct Piece;

  std::vector<Moment> moments(size_t bucket) const;
  kernels::Coefficients<double> coefficients(size_t param, const OptimizerConfig& options) const;
  at::Tensor trust_ratios(const GradBuckets& gradients, const Plan& plan,
                          const at::Tensor& decision);
  void run(kernels::Rule rule, const GradBuckets& gradients, const Plan& plan,
           const kernels::DeviceStepState& device_state);
  std::vector<Piece> cut(const Plan& plan) const;
  void fetch(Piece& piece, const GradBuckets& gradients) const;

  const FlatParams& flat_;
  storage::OffloadAllocator& allocator_;

  OptimizerConfig config_;
  bool fused_;
  int64_t piece_size_;
  at::Device where_;  // where the arithmetic runs
  kernels::Rule rule_;
  at::Tensor counted_;          // for LAMB, by parameter: 1 if this rank's sums count
  std::vector<int64_t> steps_;  // by parameter
  std::vector<std::array<storage::OffloadedTensor, 2>> moments_;  // by bucket
};

}  // namespace deepshard::zero
