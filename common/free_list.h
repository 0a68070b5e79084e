#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>

namespace deepshard {

/// Tracks the free parts of a range of offsets, and allocates from them by best fit.
class FreeList {
 public:
  /// Allocates `size` units and returns their offset, or nothing if no free part is large enough.
  std::optional<size_t> take(size_t size);
  /// Frees a part, and merges it with its free neighbours.
  void give(size_t offset, size_t size);

  /// Returns the sizes of the free parts, by offset.
  const std::map<size_t, size_t>& parts() const { return by_offset_; }

 private:
  void add(size_t offset, size_t size);
  void remove(size_t offset, size_t size);

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
};

}  // namespace deepshard
