#pragma once

#include <deepshard/device/memory/report.h>

#include <memory>
#include <mutex>

namespace deepshard::device {

/// Counts bytes for as long as someone holds their claim, on any thread. Copies share the count.
class MemoryTracker {
 public:
  using TrackedBytes = std::shared_ptr<const void>;

  TrackedBytes track(MemoryKind kind, MemoryTier tier, int64_t bytes) const;
  MemoryReport report() const;

 private:
  struct Books {
    std::mutex mutex;
    MemoryReport report;
  };
  std::shared_ptr<Books> books_ = std::make_shared<Books>();
};

}  // namespace deepshard::device
