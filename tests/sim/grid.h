#pragma once

#include <deepshard/device/grid/tasks.h>

namespace deepshard::testing::sim {

/// Runs the accelerator's real kernel, a thread at a time.
void run_grid(const device::grid::Task& task, int64_t blocks);

}  // namespace deepshard::testing::sim
