#pragma once

#include <cstdint>

namespace deepshard::comm {

/// Names a process to the other ranks, which can look at it if they share its host.
struct Process {
  enum class Health { unknown, running, stopped, dead };

  static Process self();
  Health health() const;

  uint64_t place;  ///< the running kernel and the namespace in which `id` counts; 0 if unknown
  int64_t id;
};

}  // namespace deepshard::comm
