#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace deepshard::device {

/// Reads how much memory this process needs on a device: on the CPU its resident set without the
/// allocator's idle pages, and on an accelerator the bytes of its tensors.
class MemoryProbe {
 public:
  /// Each field is the most that has been seen since the last reading.
  struct Reading {
    int64_t tensors = 0;
    int64_t other = 0;   ///< code, libraries' buffers and the heap
    int64_t record = 0;  ///< the resident set, with idle pages, if that is at a new peak; else 0

    void include(const Reading& more);
  };

  /// On the CPU, each reading also cuts the allocator's cache down to what `limit` bytes leave.
  MemoryProbe(c10::Device where, int64_t limit);
  ~MemoryProbe();
  MemoryProbe(const MemoryProbe&) = delete;
  MemoryProbe& operator=(const MemoryProbe&) = delete;

  /// Returns the peaks since the last reading. `spare` bytes are left free for `other` to grow
  /// into.
  Reading read(int64_t spare);

  /// Returns the heap's free pages to the system, or they would count as needed.
  static void trim_heap();

 private:
  c10::Device where_;
  int64_t limit_;
  int64_t spare_ = 0;
  Reading unread_;  // the peaks that any probe has read since this one's last reading
};

}  // namespace deepshard::device
