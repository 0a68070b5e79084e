#pragma once

#include <cstdint>

namespace deepshard::comm {

/// Identifies a process to the other ranks, which can check its health if they share its host.
struct Process {
  enum class Health { unknown, running, stopped, dead };

  static Process self();
  Health health() const;

  uint64_t pid_space;  ///< a hash of the running kernel and `id`'s namespace; 0 if unknown
  int64_t id;
};

}  // namespace deepshard::comm
