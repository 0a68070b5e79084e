#pragma once

#include <deepshard/engine/grad_accumulator.h>

namespace deepshard::engine {

/// What the gradients of an update's micro-batches show, over all ranks.
struct GradVariance {
  double count;        ///< of the micro-batches that have samples
  double mean_square;  ///< the mean of their squared norms
  double square_of_mean;
};

/// Collective, after GradAccumulator::close. The host waits for it.
GradVariance measure_variance(const HostStats& totals, const zero::GradReducer& gradients,
                              const Mesh& mesh);

/// Estimates how much further a large batch's update can go than a small one's.
class AdaScale {
 public:
  /// Smoothed: the variance of the small batch's gradient, and the squared norm of its expectation.
  struct Estimates {
    double variance = 0;
    double square = 0;
  };

  /// `count` is the usual number of micro-batches, over all ranks.
  AdaScale(const AdaScaleConfig& config, int64_t count, double clip_limit);

  /// Returns the update's gain. Figures that are not finite are ignored.
  double hear(const GradVariance& spread);

  Estimates estimates;

 private:
  double scale_each_;  // of a micro-batch
  double smoothing_;
  double clip_limit_;
};

}  // namespace deepshard::engine
