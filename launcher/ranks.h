#pragma once

#include <cstdint>

namespace deepshard::launcher {

/// Returns whether `--ranks` requires starting mpirun. Throws Error if another launcher has started
/// this process.
bool should_start_ranks(int64_t ranks);

/// Runs this command line on `ranks` ranks of this host, and returns their exit status. With
/// `save_on_signal`, the first termination signal asks them to save a checkpoint and stop.
int start_ranks(int64_t ranks, char** argv, bool save_on_signal);

/// Returns whether `start_ranks` has started this process.
bool is_started_rank();

}  // namespace deepshard::launcher
