#pragma once

#include <cstdint>

namespace deepshard {

/// The elements from `begin` up to, but without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

}  // namespace deepshard
