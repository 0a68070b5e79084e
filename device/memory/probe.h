#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace deepshard::device {

/// Reads how much memory this process needs on a device: on the CPU its resident set without the
/// allocator's idle pages, and on an accelerator the bytes of its tensors.
class MemoryProbe {
 public:
  /// Each is the most that has been seen since the last reading.
  struct Reading {
    int64_t tensors = 0;
    int64_t other = 0;   ///< code, libraries' buffers and the heap
    int64_t record = 0;  ///< the resident set, idle pages and all, if it has never been so large

    void include(const Reading& more);
  };

  /// On the CPU, each reading also cuts the allocator's cache down to what `limit` bytes leave.
  MemoryProbe(c10::Device where, int64_t limit);
  ~MemoryProbe();
  MemoryProbe(const MemoryProbe&) = delete;
  MemoryProbe& operator=(const MemoryProbe&) = delete;

  /// `spare` is left free for `other` to grow into.
  Reading read(int64_t spare);

  /// Returns the heap's free pages to the system, or they would count as needed.
  static void trim_heap();

 private:
  c10::Device where_;
  int64_t limit_;
  int64_t spare_ = 0;
  Reading unread_;  // as any gauge has found it
};

}  // namespace deepshard::device
