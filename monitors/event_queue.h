#pragma once

#include <deepshard/common/trace.h>

#include <mutex>
#include <utility>
#include <vector>

namespace deepshard::monitors {

/// Collects the spans of all threads, for the engine's thread to take after each optimizer step.
class EventQueue {
 public:
  /// This limit keeps a long evaluation between two steps from filling the memory.
  static constexpr size_t kMostEvents = 200'000;

  std::vector<TraceEvent> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(events_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<TraceEvent> events_;
  TraceListener listener_{[this](const TraceEvent& event) {
    const std::scoped_lock lock(mutex_);
    if (events_.size() < kMostEvents) events_.push_back(event);
  }};
};

}  // namespace deepshard::monitors
