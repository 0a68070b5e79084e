#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>

namespace deepshard {

/// The free parts of a range of offsets, handed out by best fit.
class FreeList {
 public:
  std::optional<size_t> take(size_t size);
  /// Joins the part to its free neighbours.
  void give(size_t offset, size_t size);

  /// Sizes by offset.
  const std::map<size_t, size_t>& parts() const { return by_offset_; }

 private:
  void add(size_t offset, size_t size);
  void remove(size_t offset, size_t size);

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
};

}  // namespace deepshard
