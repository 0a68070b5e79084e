#pragma once

#include <deepshard/engine/estimate/memory_plan.h>

#include <functional>

namespace deepshard::launcher {

/// Returns advice on how to bring `need` down to `limit`: changes to the config, the cheapest
/// first, and the flags that would help instead.
std::string suggest_a_fit(
    const Config& config, const engine::Deployment& deployment,
    const std::function<double(const Config&, const engine::Deployment&)>& need, double limit);

/// Returns this machine's memory and swap in bytes, or its control group's limit if that is lower.
double memory_limit();

/// Throws Error, with a suggested fix, if the ranks of one host clearly need more than `limit`
/// bytes.
void require_memory(const Config& config, const engine::ModelShape& model,
                    const engine::Deployment& deployment, int64_t ranks_here, double limit);

}  // namespace deepshard::launcher
