#pragma once

#include <functional>
#include <optional>
#include <string>

// The tests, embedded in an application that owns MPI.
namespace deepshard::testing {

/// Starts MPI at that thread level, and runs `tests` on every other rank. Returns their status, or
/// 1 if MPI is no longer usable, or was called from a thread that the level forbids.
int run_as_guest(const std::string& level, const std::function<int()>& tests);

/// Those ranks' communicator, inside `tests`.
std::optional<int> lent_communicator();

}  // namespace deepshard::testing
