#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace deepshard::device {

/// Reads how much memory this process needs on a device: on the CPU its resident set without the
/// allocator's idle pages, and on an accelerator the bytes of its tensors.
class Gauge {
 public:
  struct Reading {
    int64_t tensors = 0;  ///< their peak since the last reading
    int64_t other = 0;    ///< now: code, libraries' buffers and the heap
  };

  /// On the CPU, each reading also cuts the allocator's cache down to what `limit` bytes leave.
  Gauge(c10::Device where, int64_t limit);
  ~Gauge();
  Gauge(const Gauge&) = delete;
  Gauge& operator=(const Gauge&) = delete;

  /// `spare` is left free for `other` to grow into.
  Reading read(int64_t spare);

 private:
  c10::Device where_;
  int64_t limit_;
  int64_t peak_ = 0;  // since this one's last reading, as any gauge has found it
};

}  // namespace deepshard::device
