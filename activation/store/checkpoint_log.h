#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace deepshard::activation {

/// Collects the log lines and statistics of checkpointed regions. Regions may run on any thread and
/// outlive the engine, so the engine reads their reports from here.
class CheckpointLog {
 public:
  void add(std::string line) {
    const std::scoped_lock lock(mutex_);
    lines_.push_back(std::move(line));
  }
  /// Returns the lines that have been added since the last call.
  std::vector<std::string> take_lines() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(lines_, {});
  }

  void note_region() { has_regions_ = true; }
  bool has_regions() const { return has_regions_; }

  void count_recompute(std::chrono::duration<double> time) { recompute_seconds_ += time.count(); }
  /// Returns the total time of all recomputations so far.
  double recompute_seconds() const { return recompute_seconds_; }

 private:
  std::mutex mutex_;
  std::vector<std::string> lines_;
  std::atomic<double> recompute_seconds_ = 0;
  std::atomic<bool> has_regions_ = false;
};

}  // namespace deepshard::activation
