#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/engine/features/feature.h>

namespace deepshard::engine {

/// Implements `deepshard.memory_budget`. It runs each pipeline stage's planner, and reports for all
/// stages.
class Budget final : public Feature {
 public:
  /// Collective. `offloads` says whether checkpointed inputs can leave the device.
  Budget(const Environment& environment, const ShardedModel& model, bool offloads);

  void before_forward(ForwardOptions& options) override;
  /// Throws AllRanksError if the first plan finds that nothing fits.
  void after_update(const Step& ended) override;

 private:
  std::string explain_shortfall(int64_t least) const;
  void print_plan(const std::string& heading);

  const Config& config_;
  const zero::FlatParams& params_;
  Log log_;
  activation::Planner planner_;
  bool has_planned_ = false;
  std::vector<std::string> printed_;
  int64_t warned_at_ = 0;  // bytes
};

}  // namespace deepshard::engine
