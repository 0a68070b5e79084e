#pragma once

#include <cstdint>

namespace deepshard::launcher {

/// Whether `--ranks` calls for an mpirun. Throws Error if another launcher has started this
/// process.
bool should_start_ranks(int64_t ranks);

/// Runs this command line on so many ranks of this host, and returns their exit status. With
/// `saves`, the first signal to end asks them to save and stop.
int start_ranks(int64_t ranks, char** argv, bool saves);

/// Whether `start_ranks` has started this process.
bool is_started_rank();

}  // namespace deepshard::launcher
