#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/zero/params/flat_params.h>

namespace deepshard::engine {

/// A line for each mode, with its regions.
std::string describe_plan(const activation::Planner& planner);

/// The changes of the config that would lower the leanest plan's peak.
std::string ways_to_need_less(const Config& config, const zero::FlatParams& params,
                              const activation::Planner& planner);

}  // namespace deepshard::engine
