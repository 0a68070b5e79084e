#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deepshard::pipeline {

/// How many layers each stage takes, in order, so that the costliest stage is as cheap as can be,
/// and then the others as even. None is empty, so there must be a layer for each. Costs are 0 or
/// more.
std::vector<int64_t> balance_by(std::span<const double> costs, int stages);

/// Throws Error unless that many layers can be dealt out to the stages, and as `given` says, if it
/// is not empty.
void require_fit(std::span<const int64_t> given, int64_t layers, int stages);

}  // namespace deepshard::pipeline
