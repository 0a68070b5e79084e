#pragma once

#include <deepshard/common/free_list.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace deepshard::torch_ext {

/// A best-fit allocator over one range of addresses, backed by huge pages. Freed pages stay
/// resident, so that the next step does not fault them in again, until `trim` finds them idle.
class Arena {
 public:
  struct Usage {
    size_t live = 0;
    size_t peak_live = 0;
    size_t resident = 0;
  };

  /// Reserves address space, but no memory. If the system refuses, every allocation fails.
  explicit Arena(size_t capacity);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Returns null if the arena has no room for the block.
  void* allocate(size_t bytes);
  void release(void* block);
  bool owns(const void* block) const;

  /// Ends a period, and returns to the system the pages that were free for all of the last
  /// `idle_periods` periods.
  void trim(int64_t idle_periods);

  /// Returns the usage in bytes, and resets `peak_live`.
  Usage take_usage();

  /// From now on, idle pages go back to the system rather than let more than `bytes` be resident.
  void limit(size_t bytes);

  struct Pages {
    size_t peak_occupied = 0;  ///< the bytes of the pages that hold any part of a block
    size_t peak_resident = 0;
    size_t resident = 0;
  };
  /// Returns the usage in whole pages, as bytes, and resets its peaks.
  Pages take_pages();

 private:
  struct Page {
    int64_t last_used = 0;  ///< 0 if it is not resident
    int64_t blocks = 0;
  };

  void count_block(size_t offset, size_t size, int change);
  void release_page(size_t page);
  void enforce_limit();

  void* mapping_ = nullptr;
  std::byte* base_ = nullptr;
  size_t capacity_ = 0;

  std::mutex mutex_;
  FreeList free_;
  std::unordered_map<size_t, size_t> live_;
  std::vector<Page> pages_;
  size_t occupied_ = 0;
  size_t peak_occupied_ = 0;
  size_t peak_resident_ = 0;
  size_t limit_ = SIZE_MAX;
  int64_t period_ = 1;
  Usage usage_;
};

}  // namespace deepshard::torch_ext
