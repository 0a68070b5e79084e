#pragma once

#include <deepshard/engine/memory_plan.h>

namespace deepshard::launcher {

/// This machine's memory and swap, or its control group's limit if that is lower.
double memory_limit();

/// Throws Error, with a way out, if the ranks of one host clearly need more than `limit` bytes.
void require_room(const Config& config, const engine::ModelShape& model,
                  const engine::Deployment& deployment, int64_t ranks_here, double limit);

}  // namespace deepshard::launcher
