#pragma once

#include <deepshard/activation/budget/plan.h>
#include <deepshard/device/memory/probe.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <string>

namespace deepshard::activation {

/// Holds the memory measurements of one optimizer step.
struct MemoryProfile {
  /// Holds the measurements of a region that did not keep its activations.
  struct RegionStats {
    int64_t number = 0;  ///< in its forward pass, from 1
    std::string name;
    int64_t elements = 0;  ///< in its largest arguments
    int64_t runs = 0;
    int64_t bytes = 0;  ///< the most that keeping its activations would take
    std::chrono::duration<double> recomputations{};
  };

  MemoryTimeline timeline;
  device::MemoryProbe::Reading most;
  std::map<RegionKey, RegionStats> regions;

  int64_t peak() const;
  /// Whether this profile has all of `older`'s regions, and none on smaller arguments or less
  /// often.
  bool covers(const MemoryProfile& older) const;
};

/// Records a MemoryProfile. Any thread may call it.
class MemoryProfiler : public std::enable_shared_from_this<MemoryProfiler> {
 public:
  /// Records one run of a region. The region's lifetime ends when the entry is destroyed, if not
  /// before.
  class Entry {
   public:
    ~Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    /// Starts the lifetime. The region calls this once it has dropped its activations.
    void begin_lifetime(int64_t to_recompute, int64_t to_keep);
    /// Ends the lifetime, unless backward retains the graph: a retained graph would hold a kept
    /// region's activations beyond this point.
    void begin_recompute(bool keeps_graph);
    void end_recompute();

   private:
    friend class MemoryProfiler;
    Entry(std::shared_ptr<MemoryProfiler> profiler, RegionKey region, bool timed);
    void end_lifetime();

    std::shared_ptr<MemoryProfiler> profiler_;
    RegionKey region_;
    bool timed_;
    std::optional<size_t> lifetime_;
    std::chrono::steady_clock::time_point start_;
  };

  /// `spare` is passed to MemoryProbe::read.
  MemoryProfiler(std::shared_ptr<device::MemoryProbe> probe, c10::Device where, int64_t spare);

  /// Returns the entry for one run of a region. With `timed`, the recomputation synchronizes with
  /// the device, so that its time is accurate.
  std::unique_ptr<Entry> enter(RegionKey region, const MemoryProfile::RegionStats& stats,
                               bool timed);
  /// Reads the memory probe, and starts the next interval of the timeline.
  void mark();
  /// Returns the profile. Entries that are still alive have no effect from then on.
  MemoryProfile finish();

 private:
  void end_interval();

  std::mutex mutex_;
  std::shared_ptr<device::MemoryProbe> probe_;  // null once it has finished
  c10::Device where_;
  int64_t spare_;
  MemoryProfile profile_;
};

}  // namespace deepshard::activation
