#include <deepshard/device/memory/tracker.h>

#include <algorithm>

namespace deepshard::device {

MemoryTracker::TrackedBytes MemoryTracker::track(MemoryKind kind, MemoryTier tier,
                                                 int64_t bytes) const {
  const auto add = [counters = counters_, kind, tier](int64_t change) {
    const std::scoped_lock lock(counters->mutex);
    MemoryUse& use = counters->report(kind, tier);
    use.now += change;
    use.peak = std::max(use.peak, use.now);
  };
  add(bytes);
  return {counters_.get(), [add, bytes](const void*) { add(-bytes); }};
}

MemoryReport MemoryTracker::report() const {
  const std::scoped_lock lock(counters_->mutex);
  return counters_->report;
}

}  // namespace deepshard::device
