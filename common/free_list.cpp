#include <deepshard/common/free_list.h>

namespace deepshard {

std::optional<size_t> FreeList::take(size_t size) {
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const auto [available, offset] = *fit;
  remove(offset, available);
  if (available > size) add(offset + size, available - size);
  return offset;
}

void FreeList::give(size_t offset, size_t size) {
  if (const auto after = by_offset_.find(offset + size); after != by_offset_.end()) {
    size += after->second;
    remove(after->first, after->second);
  }
  if (const auto next = by_offset_.lower_bound(offset); next != by_offset_.begin()) {
    const auto [before, before_size] = *std::prev(next);
    if (before + before_size == offset) {
      remove(before, before_size);
      offset = before;
      size += before_size;
    }
  }
  add(offset, size);
}

void FreeList::add(size_t offset, size_t size) {
  by_offset_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

void FreeList::remove(size_t offset, size_t size) {
  by_offset_.erase(offset);
  by_size_.erase({size, offset});
}

}  // namespace deepshard
