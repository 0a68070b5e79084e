#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/kernels/optimizer_math.h>

#include <span>
#include <vector>

namespace deepshard::kernels {

// Edited weights: users may change a 16-bit weight in place between updates. An element that no
// longer equals its rounded master has been edited, and replaces the master.

/// Flat tensors of one length. Those that a rule does not need are undefined.
struct UpdateOperands {
  at::Tensor weights;
  at::Tensor master;  ///< fp32 copy of 16-bit weights
  at::Tensor gradient;
  at::Tensor first;
  at::Tensor second;
};

/// Elements [begin, end) of the operands, which belong to one weight.
struct Segment {
  int64_t begin;
  int64_t end;
  Coefficients<double> coefficients;
  int64_t weight = 0;  ///< its index in the tensors of `DeviceStepState`
};

/// What an update reads and writes on the operands' device, so that the host need not wait for it.
/// All hold doubles, and any may be undefined.
struct DeviceStepState {
  /// From `decide_step_on_device`. It may forbid the update, and replaces the segments' gradient
  /// scale. Only an accelerator's kernels can obey it.
  at::Tensor decision;
  at::Tensor trust;  ///< by weight: a further factor of the rate
  at::Tensor sums;   ///< by weight: the LambSquares that Rule::lamb_measure adds to
};

/// Scales the gradient, updates the moments and the weights, and casts, in one pass if `fused`.
void update(Rule rule, const UpdateOperands& operands, std::span<const Segment> segments,
            const DeviceStepState& device_state, bool fused);

/// As `decide_step`, for single doubles on an accelerator.
at::Tensor decide_step_on_device(const ClipOptions& rule, const at::Tensor& squares,
                                 const at::Tensor& faults);

int moments_of(Rule rule);

}  // namespace deepshard::kernels
