#pragma once

#include <deepshard/kernels/gpu/tasks.h>

namespace deepshard::testing::sim {

/// Runs the accelerator's real kernel, a thread at a time.
void run_grid(const kernels::gpu::Task& task, int64_t blocks);

}  // namespace deepshard::testing::sim
