#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/engine/setup.h>

namespace deepshard::engine {

/// `deepshard.memory_budget`: runs the planner, and tells the user what it finds.
class Budget {
 public:
  /// Collective. With `gathers_in_step`, the data-parallel ranks gather weights in their replays.
  Budget(const Config& config, const Mesh& mesh, at::Device where, bool offloads,
         bool gathers_in_step, Log log);

  activation::Planner& planner() { return planner_; }

  /// Collective. Throws SharedError if the first plan finds that nothing fits.
  void end_update(int64_t step, bool typical);

 private:
  std::string describe_plan() const;
  std::string remedies() const;

  const Config& config_;
  const Mesh& mesh_;
  at::Device device_;
  Log log_;
  activation::Planner planner_;
  bool has_planned_ = false;
  std::string description_;
  int64_t warned_at_ = 0;  // bytes
};

}  // namespace deepshard::engine
