#pragma once

#include <deepshard/engine/estimate/memory_plan.h>

#include <functional>

namespace deepshard::launcher {

/// Changes of the config, the cheapest first, after which `need` is at most `limit`; and the flags
/// that would help instead.
std::string suggest_a_fit(
    const Config& config, const engine::Deployment& deployment,
    const std::function<double(const Config&, const engine::Deployment&)>& need, double limit);

/// This machine's memory and swap, or its control group's limit if that is lower.
double memory_limit();

/// Throws Error, with a way out, if the ranks of one host clearly need more than `limit` bytes.
void require_room(const Config& config, const engine::ModelShape& model,
                  const engine::Deployment& deployment, int64_t ranks_here, double limit);

}  // namespace deepshard::launcher
