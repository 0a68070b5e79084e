#pragma once

#include <deepshard/activation/reversible/streams.h>
#include <deepshard/device/late_checks.h>

namespace deepshard::reversible {

/// A few hundred elements of some dense streams, spread over each.
at::Tensor sample_of(const Streams& streams);

/// Compares rebuilt streams with samples of the true ones.
class DriftGauge {
 public:
  /// It writes its reading to `shown`.
  DriftGauge(std::optional<double> limit, std::shared_ptr<at::Tensor> shown)
      : limit_(limit), shown_(std::move(shown)) {}

  /// Hears of a block's result, for the default limit.
  void note_result(const at::Tensor& result);

  void restart() { worst_.reset(); }
  /// Values that are not finite are left to the check for overflow.
  void measure(const Streams& rebuilt, const at::Tensor& sample);
  /// Throws Error if the drift is beyond the limit, now or as a late check.
  void check() const;

 private:
  std::optional<double> limit_;
  std::shared_ptr<at::Tensor> shown_;
  std::shared_ptr<device::LateChecks> late_ = device::LateCheckScope::current();
  bool narrow_ = false;
  at::Tensor worst_;
};

}  // namespace deepshard::reversible
