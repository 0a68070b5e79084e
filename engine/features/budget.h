#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/engine/sharded_model.h>

namespace deepshard::engine {

/// `deepshard.memory_budget`: runs each stage's planner, and reports for all of them.
class Budget {
 public:
  /// Collective.
  Budget(const Config& config, const ShardedModel& shards, bool offloads, Log log);

  activation::Planner& planner() { return planner_; }

  /// This update's memory is not that of those to come.
  void disregard_update() { typical_ = false; }
  /// Collective. Throws AllRanksError if the first plan finds that nothing fits.
  void end_update(int64_t step);

 private:
  std::string explain_shortfall(int64_t least) const;
  void print_plan(const std::string& heading);

  const Config& config_;
  const zero::FlatParams& params_;
  Log log_;
  activation::Planner planner_;
  bool typical_ = true;
  bool has_planned_ = false;
  std::vector<std::string> printed_;
  int64_t warned_at_ = 0;  // bytes
};

}  // namespace deepshard::engine
