#pragma once

#include <deepshard/activation/budget/plan.h>
#include <deepshard/device/gauge.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <string>

namespace deepshard::activation {

/// The measurements of one update.
struct Survey {
  /// A region that did not keep its activations.
  struct Subject {
    int64_t number = 0;  ///< in its forward pass, from 1
    std::string name;
    int64_t elements = 0;  ///< of its arguments, at the most
    int64_t runs = 0;
    int64_t bytes = 0;  ///< to keep it, at the most
    std::chrono::duration<double> replays{};
  };

  Timeline timeline;
  device::Gauge::Reading most;
  std::map<RegionKey, Subject> subjects;

  int64_t peak() const;
  /// Whether it has seen all of `older`'s regions, and none on smaller arguments or less often.
  bool covers(const Survey& older) const;
};

/// Writes a Survey. Any thread may call it.
class Surveyor : public std::enable_shared_from_this<Surveyor> {
 public:
  /// A region's line in the survey. The region's stay ends when it is destroyed, if not before.
  class Entry {
   public:
    ~Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    /// Once the region has dropped what it saved.
    void begin_stay(int64_t to_recompute, int64_t to_keep);
    /// A graph that is kept would hold a kept region's activations beyond this.
    void begin_replay(bool keeps_graph);
    void end_replay();

   private:
    friend class Surveyor;
    Entry(std::shared_ptr<Surveyor> surveyor, RegionKey region, bool timed);
    void end_stay();

    std::shared_ptr<Surveyor> surveyor_;
    RegionKey region_;
    bool timed_;
    std::optional<size_t> stay_;
    std::chrono::steady_clock::time_point start_;
  };

  /// `spare` is for the gauge.
  Surveyor(std::shared_ptr<device::Gauge> gauge, c10::Device where, int64_t spare);

  /// With `timed`, its replay waits for the device.
  std::unique_ptr<Entry> enter(RegionKey region, const Survey::Subject& subject, bool timed);
  /// Reads the gauge, and starts the next stretch.
  void mark();
  /// Entries that live on change nothing.
  Survey finish();

 private:
  void end_stretch();

  std::mutex mutex_;
  std::shared_ptr<device::Gauge> gauge_;  // null once it has finished
  c10::Device where_;
  int64_t spare_;
  Survey survey_;
};

}  // namespace deepshard::activation
