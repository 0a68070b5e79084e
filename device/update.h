#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/device/update_math.h>

#include <span>
#include <vector>

namespace deepshard::device {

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
};

/// Scales the gradient, updates the moments and the weights, and casts, in one pass if `fused`.
/// For Rule::lamb_measure, returns each segment's sums.
std::vector<LambSquares> update(Rule rule, const UpdateOperands& operands,
                                std::span<const Segment> segments, bool fused);

int moments_of(Rule rule);

}  // namespace deepshard::device
