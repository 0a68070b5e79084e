#pragma once

#include <cstdint>

namespace deepshard {

/// The half-open range of elements [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

}  // namespace deepshard
