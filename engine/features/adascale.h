#pragma once

#include <deepshard/engine/features/feature.h>

namespace deepshard::engine {

/// Estimates how much further a large batch's step can go than a small one's, and multiplies the
/// learning rate by that gain.
class AdaScale final : public Feature {
 public:
  AdaScale(const Environment& environment, const zero::GradReducer& gradients);

  void check_backward(const GradAccumulator& accumulator) const override;
  bool needs_host_sync() const override { return true; }
  void after_reduce(Step& step) override;
  void on_commit(const Update& update, const checkpoints::Counters& counters) override;
  void save_state(checkpoints::StateDict& state) const override;
  void load_state(const checkpoints::LoadedState& state) override;

 private:
  /// The statistics of the gradients of a step's micro-batches, over all ranks.
  struct GradVariance {
    double count;        ///< of the micro-batches that have samples
    double mean_square;  ///< the mean of their squared norms
    double square_of_mean;
  };

  GradVariance measure_variance(const HostStats& totals) const;
  double update_gain(const GradVariance& stats);

  const Environment& environment_;
  const zero::GradReducer& gradients_;
  double scale_each_;  // of a micro-batch
  double smoothing_;
  // These are moving averages of the variance of the small batch's gradient, and of the squared
  // norm of its expectation.
  double variance_ = 0;
  double square_ = 0;
  int64_t position_before_ = 0;  // in the schedule
};

}  // namespace deepshard::engine
