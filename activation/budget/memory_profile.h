#pragma once

#include <deepshard/activation/budget/plan.h>
#include <deepshard/device/memory/probe.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <string>

namespace deepshard::activation {

/// The measurements of one update.
struct MemoryProfile {
  /// A region that did not keep its activations.
  struct Subject {
    int64_t number = 0;  ///< in its forward pass, from 1
    std::string name;
    int64_t elements = 0;  ///< of its arguments, at the most
    int64_t runs = 0;
    int64_t bytes = 0;  ///< to keep it, at the most
    std::chrono::duration<double> recomputations{};
  };

  MemoryTimeline timeline;
  device::MemoryProbe::Reading most;
  std::map<RegionKey, Subject> subjects;

  int64_t peak() const;
  /// Whether it has seen all of `older`'s regions, and none on smaller arguments or less often.
  bool covers(const MemoryProfile& older) const;
};

/// Writes a MemoryProfile. Any thread may call it.
class MemoryProfiler : public std::enable_shared_from_this<MemoryProfiler> {
 public:
  /// A region's line in the survey. The region's stay ends when it is destroyed, if not before.
  class Entry {
   public:
    ~Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    /// Once the region has dropped what it saved.
    void begin_lifetime(int64_t to_recompute, int64_t to_keep);
    /// A graph that is kept would hold a kept region's activations beyond this.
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

  /// `spare` is for the gauge.
  MemoryProfiler(std::shared_ptr<device::MemoryProbe> probe, c10::Device where, int64_t spare);

  /// With `timed`, its replay waits for the device.
  std::unique_ptr<Entry> enter(RegionKey region, const MemoryProfile::Subject& subject, bool timed);
  /// Reads the gauge, and starts the next stretch.
  void mark();
  /// Entries that live on change nothing.
  MemoryProfile finish();

 private:
  void end_stretch();

  std::mutex mutex_;
  std::shared_ptr<device::MemoryProbe> probe_;  // null once it has finished
  c10::Device where_;
  int64_t spare_;
  MemoryProfile profile_;
};

}  // namespace deepshard::activation
