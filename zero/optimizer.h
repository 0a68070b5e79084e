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
  void apply_trust_ratios(const Gradients& gradients, Plan& plan);
  /// Returns the sums by weight.
  std::vector<device::LambSquares> run(device::Rule rule, const Gradients& gradients,
                                       const Plan& plan);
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
  std::vector<int64_t> steps_;                   // by weight
  std::vector<std::array<Resting, 2>> moments_;  // by bucket
};

}  // namespace deepshard::zero
