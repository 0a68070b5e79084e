#pragma once

#include <deepshard/activation/reversible/streams.h>
#include <deepshard/device/deferred_asserts.h>

namespace deepshard::reversible {

/// A few hundred elements of some dense streams, spread over each.
at::Tensor sample_of(const Streams& streams);

/// Compares rebuilt streams with samples of the true ones.
class ReconstructionError {
 public:
  /// It writes its reading to `shown`.
  ReconstructionError(std::optional<double> limit, std::shared_ptr<at::Tensor> shown)
      : limit_(limit), shown_(std::move(shown)) {}

  /// Hears of a block's result, for the default limit.
  void note_result(const at::Tensor& result);

  /// Before a walk from the sequence's result.
  void restart(const Streams& end);
  /// What was not finite in forward already is left to the check for overflow.
  void measure(const at::Tensor& rebuilt, const at::Tensor& truth);
  /// Throws Error if the drift is beyond the limit, now or as a late check.
  void check() const;

 private:
  std::optional<double> limit_;
  std::shared_ptr<at::Tensor> shown_;
  std::shared_ptr<device::DeferredAsserts> late_ = torch_ext::ExecutionContext::current().asserts;
  bool narrow_ = false;
  at::Tensor worst_;
  at::Tensor size_;  // of the last truth that was not 0
  at::Tensor overflowed_;
};

}  // namespace deepshard::reversible
