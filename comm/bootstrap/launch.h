#pragma once

// What the environment says about the launcher.
#include <cstdint>
#include <optional>
#include <string_view>

namespace deepshard::comm {

/// How many processes the environment says were launched together.
struct Launch {
  std::string_view variable;
  int64_t size;
};
std::optional<Launch> detect_launch();

/// This process's place among those of its host, if a known launcher says it.
std::optional<int64_t> local_rank();

}  // namespace deepshard::comm
