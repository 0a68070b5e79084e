#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/device/update.h>
#include <deepshard/zero/gradients.h>
#include <deepshard/zero/parameter_groups.h>

#include <array>
#include <vector>

namespace deepshard::zero {

/// Any of the update rules, with state for the elements that this rank owns.
class Optimizer {
 public:
  Optimizer(const FlatWeights& weights, std::vector<WeightSettings> settings, const Config& config,
            Home& home);

  /// Makes state for a bucket that was dormant.
  void wake(size_t bucket);

  /// Updates this rank's part of the weights that any rank has `used`, from `gradient_scale` x
  /// their gradients. The others get no decay and no momentum step.
  void update(const Gradients& gradients, const std::vector<bool>& used, double gradient_scale,
              const config::Rates& rates);

  /// Whether an accelerator's kernels do all the work, so that a device::Gate there can decide.
  bool obeys_gates() const;
  /// As `update`. If the gate turns out to be shut, call `retract` before the next.
  void update_if(const at::Tensor& gate, const Gradients& gradients, const std::vector<bool>& used,
                 const config::Rates& rates);
  void retract(const std::vector<bool>& used);

  /// Optimizers of one family can continue from each other's state.
  std::string_view family() const;
  struct Moment {
    std::string_view name;
    double initial;
    const Resting& values;
  };
  std::vector<Moment> moments(size_t bucket) const;
  /// How many updates each weight has had.
  std::vector<int64_t>& steps() { return steps_; }

 private:
  using Plan = std::vector<std::optional<device::Coefficients<double>>>;  // by weight
  struct Piece;

  device::Coefficients<double> coefficients(size_t weight, const config::Rates& rates) const;
  void apply(const Gradients& gradients, const std::vector<bool>& used, double gradient_scale,
             const at::Tensor& gate, const config::Rates& rates);
  at::Tensor trust_ratios(const Gradients& gradients, const Plan& plan, const at::Tensor& gate);
  void run(device::Rule rule, const Gradients& gradients, const Plan& plan,
           const device::Steering& steering);
  std::vector<Piece> cut(const Plan& plan) const;
  void borrow(Piece& piece, const Gradients& gradients) const;

  const FlatWeights& flat_;
  Home& home_;
  std::vector<WeightSettings> settings_;
  OptimizerConfig config_;
  bool fused_;
  int64_t piece_size_;
  at::Device where_;  // the arithmetic runs
  device::Rule rule_;
  at::Tensor counted_;                           // for LAMB, by weight: 1 if this rank's sums count
  std::vector<int64_t> steps_;                   // by weight
  std::vector<std::array<Resting, 2>> moments_;  // by bucket
};

}  // namespace deepshard::zero
