#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deepshard::pipeline {

/// Returns how many layers each stage takes, in order, so that the costliest stage is as cheap as
/// possible, and then the others are as even as possible. No stage is empty, so there must be at
/// least as many layers as stages. Costs are 0 or more.
std::vector<int64_t> balance_by(std::span<const double> costs, int stages);

/// Throws Error if there are fewer layers than stages, or if `given` is not empty and does not add
/// up to `layers`.
void require_fit(std::span<const int64_t> given, int64_t layers, int stages);

}  // namespace deepshard::pipeline
