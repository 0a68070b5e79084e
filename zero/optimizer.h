#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/device/update.h>
#include <deepshard/zero/gradients.h>
#include <deepshard/zero/parameter_groups.h>

#include <vector>

namespace deepshard::zero {

/// Any of the update rules, with state for the elements that this rank owns.
class Optimizer {
 public:
  Optimizer(const FlatWeights& weights, std::vector<WeightSettings> settings, const Config& config,
            const Mesh& mesh);

  /// Updates the weights that any rank has `used`, from `gradient_scale` x their gradients, and
  /// gives every rank the results. The others get no decay and no momentum step.
  void update(const Gradients& gradients, const std::vector<bool>& used, double gradient_scale,
              const config::Rates& rates);

  /// Moments and master weights.
  int64_t state_bytes() const;

 private:
  using Plan = std::vector<std::optional<device::Coefficients<double>>>;  // by weight

  device::Coefficients<double> coefficients(size_t weight, const config::Rates& rates) const;
  void apply_trust_ratios(const Gradients& gradients, Plan& plan);
  /// Returns the sums by member of the bucket.
  std::vector<device::LambSquares> run(device::Rule rule, size_t bucket, const Gradients& gradients,
                                       const Plan& plan);

  const FlatWeights& flat_;
  std::vector<WeightSettings> settings_;
  OptimizerConfig config_;
  bool fused_;
  Group group_;
  Group tensor_group_;
  device::Rule rule_;
  std::vector<int64_t> steps_;                    // by weight
  std::vector<device::UpdateOperands> operands_;  // by bucket
};

}  // namespace deepshard::zero
