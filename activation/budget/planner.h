#pragma once

#include <deepshard/activation/budget/memory_profile.h>
#include <deepshard/comm/group.h>

#include <deque>

namespace deepshard::activation {

/// Chooses each region's mode for `deepshard.memory_budget`. A region runs in the leanest one until
/// it has been measured on arguments as large as its present ones.
class Planner {
 public:
  /// Groups that nothing else uses at the same time.
  struct Ranks {
    Group stage;     ///< those that follow one plan
    Group lockstep;  ///< those whose replays make collective calls together
  };
  struct Choice {
    Mode mode;
    std::unique_ptr<MemoryProfiler::Entry> entry;  ///< only in the leanest mode
  };
  /// Of one update, on the rank of the stage that has needed the most.
  struct Review {
    int64_t peak = 0;
    bool planned = false;  ///< a plan has been made now, and these are set:
    int64_t least = 0;
    int64_t expected = 0;
  };

  Planner(int64_t budget, c10::Device where, bool offloads, Ranks ranks);

  /// Whether the leanest mode moves inputs off the device.
  bool offloads() const { return offloads_; }

  /// Before each forward pass with gradients.
  void begin_pass();
  /// Collective in `lockstep`. `number` counts the regions of a pass from 1.
  Choice choose(int64_t number, const std::string& name, int64_t elements);
  /// Collective. An update that is not `typical` of those to come is not measured.
  Review end_update(bool typical);

  /// The regions that have been measured, in the order of their numbers.
  std::vector<std::pair<RegionKey, MemoryProfile::Subject>> subjects() const;
  const Plan& plan() const { return plan_; }

 private:
  int64_t margin() const;
  int64_t room() const;
  void remember(MemoryProfile profile);
  std::vector<KeepCandidate> share_candidates() const;
  void make_plan(Review& review);

  int64_t budget_;
  c10::Device where_;
  bool offloads_;
  Ranks ranks_;
  std::shared_ptr<device::MemoryProbe> probe_;

  std::shared_ptr<MemoryProfiler> profiler_;
  std::map<RegionKey, int64_t> runs_;  // in this update
  bool is_lean_ = false;               // from here to the update's end
  bool was_lean_ = true;               // from its start to here
  int updates_ = 0;                    // that were typical, up to kFirstUpdates
  int64_t first_peak_ = 0;
  std::deque<MemoryProfile> profiles_;
  std::map<RegionKey, MemoryProfile::Subject> known_;  // each from its largest survey
  int64_t other_ = 0;
  int64_t reserve_ = 0;  // by how much plans have turned out to be too hopeful
  Plan plan_;
  int64_t planned_room_ = 0;
};

}  // namespace deepshard::activation
