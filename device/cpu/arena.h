#pragma once

#include <deepshard/device/free_list.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace deepshard::device::cpu {

/// A best-fit allocator over one range of addresses, backed by huge pages. Freed pages stay
/// resident, so that the next step does not fault them in again, until `trim` finds them idle.
class Arena {
 public:
  struct Usage {
    size_t live = 0;
    size_t peak_live = 0;
    size_t resident = 0;
  };

  /// Reserves addresses only. If the system refuses, every allocation fails.
  explicit Arena(size_t capacity);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Null if there is no room.
  void* allocate(size_t bytes);
  void release(void* block);
  bool owns(const void* block) const;

  /// Ends a period, and returns to the system the pages that were free for all of the last
  /// `idle_periods` periods.
  void trim(int64_t idle_periods);

  /// Also restarts `peak_live`.
  Usage take_usage();

 private:
  void touch(size_t offset, size_t size);

  void* mapping_ = nullptr;
  std::byte* base_ = nullptr;
  size_t capacity_ = 0;

  std::mutex mutex_;
  FreeList free_;
  std::unordered_map<size_t, size_t> live_;
  std::vector<int64_t> last_used_;  // per page; 0 if not resident
  int64_t period_ = 1;
  Usage usage_;
};

}  // namespace deepshard::device::cpu
