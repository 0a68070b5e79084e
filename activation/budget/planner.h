#pragma once

#include <deepshard/activation/budget/memory_profile.h>
#include <deepshard/comm/group.h>

#include <deque>

namespace deepshard::activation {

/// Chooses each checkpointed region's mode for `deepshard.memory_budget`. A region runs in the
/// minimum-memory mode until it has been measured on arguments as large as its current ones.
class Planner {
 public:
  /// Nothing else may use these groups at the same time.
  struct Ranks {
    Group stage;     ///< the ranks that follow one plan
    Group lockstep;  ///< the ranks whose recomputations make collective calls together
  };
  struct Choice {
    Mode mode;
    std::unique_ptr<MemoryProfiler::Entry> entry;  ///< only in the minimum-memory mode
  };
  /// Summarizes one step, for the rank of the pipeline stage that needed the most memory.
  struct StepSummary {
    int64_t peak = 0;
    bool planned = false;  ///< a plan has been made now, and these are set:
    int64_t least = 0;
    int64_t expected = 0;
  };

  Planner(int64_t budget, c10::Device where, bool offloads, Ranks ranks);

  /// Whether the minimum-memory mode moves inputs off the device.
  bool offloads() const { return offloads_; }

  /// The engine calls this before each forward pass with gradients.
  void begin_pass();
  /// Chooses the mode for one run of a region. It is collective in `lockstep`. `number` counts the
  /// regions of a forward pass from 1.
  Choice choose(int64_t number, const std::string& name, int64_t elements);
  /// Collective. Ends a step's profile, and makes a new plan if one is needed. A step that is not
  /// `typical` of the later ones is not measured.
  StepSummary end_step(bool typical);

  /// Returns the regions that have been measured, in the order of their numbers.
  std::vector<std::pair<RegionKey, MemoryProfile::RegionStats>> regions() const;
  const Plan& plan() const { return plan_; }

 private:
  int64_t margin() const;
  int64_t room() const;
  void remember(MemoryProfile profile);
  std::vector<KeepCandidate> share_candidates() const;
  void make_plan(StepSummary& review);

  int64_t budget_;
  c10::Device where_;
  bool offloads_;
  Ranks ranks_;
  std::shared_ptr<device::MemoryProbe> probe_;

  std::shared_ptr<MemoryProfiler> profiler_;
  std::map<RegionKey, int64_t> runs_;  // in this step
  bool is_minimal_ = false;            // minimum-memory mode, until the step ends
  bool was_minimal_ = true;            // minimum-memory mode, since the step began
  int steps_ = 0;                      // typical steps so far, up to kFirstSteps
  int64_t first_peak_ = 0;
  std::deque<MemoryProfile> profiles_;
  std::map<RegionKey, MemoryProfile::RegionStats> known_;  // each from its largest profile
  int64_t other_ = 0;
  int64_t reserve_ = 0;  // by how much plans have underestimated the peak
  Plan plan_;
  int64_t planned_room_ = 0;
};

}  // namespace deepshard::activation
