#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/zero/params/flat_params.h>

namespace deepshard::engine {

/// Returns a line for each mode, which lists the checkpointed regions that use it.
std::string describe_plan(const activation::Planner& planner);

/// Lists the changes to the config that would lower the minimum-memory plan's peak.
std::string ways_to_need_less(const Config& config, const zero::FlatParams& params,
                              const activation::Planner& planner);

}  // namespace deepshard::engine
