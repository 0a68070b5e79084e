#pragma once

#include <deepshard/device/memory/report.h>

#include <memory>
#include <mutex>

namespace deepshard::device {

/// Counts bytes for as long as the TrackedBytes that `track` returned is held, on any thread.
/// Copies of a tracker share its counts.
class MemoryTracker {
 public:
  using TrackedBytes = std::shared_ptr<const void>;

  TrackedBytes track(MemoryKind kind, MemoryTier tier, int64_t bytes) const;
  MemoryReport report() const;

 private:
  struct Counters {
    std::mutex mutex;
    MemoryReport report;
  };
  std::shared_ptr<Counters> counters_ = std::make_shared<Counters>();
};

}  // namespace deepshard::device
