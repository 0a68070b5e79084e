#pragma once

#include <cstdint>

namespace deepshard {

/// Adds a value to a running hash. Order matters, and every bit of `value` affects every bit of the
/// result.
constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  uint64_t x = (digest ^ value) * 0x9E3779B97F4A7C15 + 1;
  x = (x ^ (x >> 32)) * 0xD6E8FEB86659FD93;
  return x ^ (x >> 32);
}

/// Scrambles `x` with the finaliser of SplitMix64.
constexpr uint64_t splitmix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

}  // namespace deepshard
