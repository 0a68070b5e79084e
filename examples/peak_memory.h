#pragma once

#include <malloc.h>

#include <cstdint>
#include <fstream>
#include <string>

/// Returns the process's peak resident memory, in MiB, since the last call.
inline int64_t take_peak_mib() {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kib;
  }
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;
  return kib / 1024;
}
