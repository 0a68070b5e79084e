#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/kernels/optimizer.h>
#include <deepshard/zero/grads/grad_reducer.h>
#include <deepshard/zero/optim/parameter_groups.h>

#include <array>
#include <vector>

namespace deepshard::zero {

/// Any of the update rules, with state for the elements that this rank owns.
class FusedOptimizer {
 public:
  FusedOptimizer(const FlatParams& params, std::vector<ParamSettings> settings,
                 const Config& config, storage::OffloadAllocator& allocator);

  /// Makes state for a bucket that was dormant.
  void unfreeze(size_t bucket);

  /// Updates this rank's part of the weights that any rank has `used`, from `gradient_scale` x
  /// their gradients. The others get no decay and no momentum step.
  void update(const GradReducer& gradients, const std::vector<bool>& used, double gradient_scale,
              const config::Hyperparams& rates);

  /// Whether an accelerator's kernels do all the work, so that a kernels::StepDecision there can
  /// decide.
  bool supports_device_skip() const;
  /// As `update`. If the gate turns out to be shut, call `undo_step_count` before the next.
  void update_if(const at::Tensor& decision, const GradReducer& gradients,
                 const std::vector<bool>& used, const config::Hyperparams& rates);
  void undo_step_count(const std::vector<bool>& used);

  /// Optimizers of one family can continue from each other's state.
  std::string_view family() const;
  struct Moment {
    std::string_view name;
    double initial;
    const storage::OffloadedTensor& values;
  };
  std::vector<Moment> moments(size_t bucket) const;
  /// How many updates each weight has had.
  std::vector<int64_t>& steps() { return steps_; }

 private:
  using Plan = std::vector<std::optional<kernels::Coefficients<double>>>;  // by weight
  struct Piece;

  kernels::Coefficients<double> coefficients(size_t param, const config::Hyperparams& rates) const;
  void apply(const GradReducer& gradients, const std::vector<bool>& used, double gradient_scale,
             const at::Tensor& decision, const config::Hyperparams& rates);
  at::Tensor trust_ratios(const GradReducer& gradients, const Plan& plan,
                          const at::Tensor& decision);
  void run(kernels::Rule rule, const GradReducer& gradients, const Plan& plan,
           const kernels::DeviceStepState& device_state);
  std::vector<Piece> cut(const Plan& plan) const;
  void fetch(Piece& piece, const GradReducer& gradients) const;

  const FlatParams& flat_;
  storage::OffloadAllocator& allocator_;
  std::vector<ParamSettings> settings_;
  OptimizerConfig config_;
  bool fused_;
  int64_t piece_size_;
  at::Device where_;  // the arithmetic runs
  kernels::Rule rule_;
  at::Tensor counted_;          // for LAMB, by weight: 1 if this rank's sums count
  std::vector<int64_t> steps_;  // by weight
  std::vector<std::array<storage::OffloadedTensor, 2>> moments_;  // by bucket
};

}  // namespace deepshard::zero
