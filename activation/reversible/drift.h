#pragma once

#include <deepshard/activation/reversible/state.h>
#include <deepshard/device/deferred_asserts.h>

namespace deepshard::reversible {

/// Returns a few hundred elements of a state, spread evenly over its tensors, which must be dense.
at::Tensor sample_of(const State& state);

/// Measures the drift, by comparing reconstructed states with samples of the true ones.
class ReconstructionError {
 public:
  /// The largest error so far is written to `reported`.
  ReconstructionError(std::optional<double> limit, std::shared_ptr<at::Tensor> reported)
      : limit_(limit), reported_(std::move(reported)) {}

  /// Notes the precision of a block's result, which decides the default limit.
  void note_result(const at::Tensor& result);

  /// Resets the error before a reconstruction that starts from the sequence's output, `end`.
  void restart(const State& end);
  /// Includes the error of `rebuilt`. Values that were already non-finite in the forward pass are
  /// left to the overflow check.
  void measure(const at::Tensor& rebuilt, const at::Tensor& truth);
  /// Throws Error if the drift exceeds the limit, either now or as a deferred assert.
  void check() const;

 private:
  std::optional<double> limit_;
  std::shared_ptr<at::Tensor> reported_;
  std::shared_ptr<device::DeferredAsserts> asserts_ =
      torch_ext::ExecutionContext::current().asserts;
  bool narrow_ = false;
  at::Tensor worst_;
  at::Tensor size_;  // the last nonzero norm of a true value
  at::Tensor overflowed_;
};

}  // namespace deepshard::reversible
