#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/kernels/optimizer_math.h>

#include <span>
#include <vector>

namespace deepshard::kernels {

// Edited parameters: the application may change a 16-bit parameter in place between optimizer
// steps. An element that no longer equals its rounded master weight has been edited, and replaces
// the master weight.

/// The operands of an update, which are flat tensors of one length. Those that a rule does not need
/// are undefined.
struct UpdateOperands {
  at::Tensor weights;
  at::Tensor master;  ///< fp32 master weights, if the parameters have 16 bits
  at::Tensor gradient;
  at::Tensor first;   ///< first moment
  at::Tensor second;  ///< second moment
};

/// Elements [begin, end) of the operands, which belong to one parameter.
struct Segment {
  int64_t begin;
  int64_t end;
  Coefficients<double> coefficients;
  int64_t weight = 0;  ///< that parameter's index in the tensors of `DeviceStepState`
};

/// The state that an optimizer step reads and writes on the operands' device, so that the host need
/// not wait for it. All the tensors hold doubles, and any may be undefined.
struct DeviceStepState {
  /// This is the result of `decide_step_on_device`. It may skip the step, and it replaces the
  /// segments' gradient scale. Only an accelerator's kernels support it.
  at::Tensor decision;
  at::Tensor trust;  ///< by parameter: a further factor of the learning rate
  at::Tensor sums;   ///< by parameter: the LambSquares that Rule::lamb_measure adds to
};

/// Scales the gradient, updates the moments and the parameters, and casts, in one pass if `fused`.
void update(Rule rule, const UpdateOperands& operands, std::span<const Segment> segments,
            const DeviceStepState& device_state, bool fused);

/// Runs `decide_step` on an accelerator. `squares` and `faults` each hold one double.
at::Tensor decide_step_on_device(const ClipOptions& rule, const at::Tensor& squares,
                                 const at::Tensor& faults);

/// Returns how many state tensors the rule keeps per parameter.
int moments_of(Rule rule);

}  // namespace deepshard::kernels
