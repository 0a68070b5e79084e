#pragma once

// Reads what the launcher has put in the environment.
#include <cstdint>
#include <optional>
#include <string_view>

namespace deepshard::comm {

/// The number of processes that were launched together, and the environment variable that gives it.
struct Launch {
  std::string_view variable;
  int64_t size;
};
std::optional<Launch> detect_launch();

/// Returns this process's index among those of its host, if a known launcher provides it.
std::optional<int64_t> local_rank();

}  // namespace deepshard::comm
