#include <deepshard/comm/object_collectives.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/engine/features/budget.h>
#include <deepshard/engine/features/budget_text.h>
#include <fmt/format.h>

#include <sstream>

namespace deepshard::engine {
namespace {

std::string size_text(int64_t bytes) { return config::in_binary_units(static_cast<double>(bytes)); }

activation::Planner::Ranks planning_ranks(const Config& config, const ShardedModel& model) {
  const Mesh& mesh = model.params().mesh();
  const Group stage = mesh.stage().split(0, group_options(config));
  return {stage, model.passes_are_collective() ? stage : mesh.tensor()};
}

}  // namespace

Budget::Budget(const Environment& environment, const ShardedModel& model, bool offloads)
    : config_(environment.config),
      params_(model.params()),
      log_(environment.log),
      planner_(config_.activations.budget, model.device(), offloads,
               planning_ranks(config_, model)) {}

void Budget::before_forward(ForwardOptions& options) {
  options.planner = &planner_;
  if (options.trains) planner_.begin_pass();
}

void Budget::after_update(const Step& ended) {
  const int64_t step = ended.counters.step;
  const activation::Planner::StepSummary local = planner_.end_step(ended.is_typical);
  const auto [peak, planned, least, expected] = comm::max_numbers<4>(
      params_.mesh().pipeline(), {local.peak, local.planned ? 1 : 0, local.least, local.expected},
      "the memory budget");

  const int64_t budget = config_.activations.budget;
  if (planned != 0 && !std::exchange(has_planned_, true) && least > budget)
    throw comm::AllRanksError(explain_shortfall(least));
  if (least > std::max(budget, warned_at_)) {
    warned_at_ = least;
    log_(fmt::format("warning: since step {}, {}", step, explain_shortfall(least)));
  } else if (peak > std::max(budget, warned_at_ + warned_at_ / 100)) {
    warned_at_ = peak;
    log_(
        fmt::format("warning: step {} took {} on a rank, which is over deepshard.memory_budget, {}",
                    step, size_text(peak), size_text(budget)));
  }
  if (planned == 0) return;
  print_plan(
      fmt::format("the plan for a memory budget of {}, from step {}: a peak of {}; the "
                  "minimum-memory plan has {}",
                  size_text(budget), step + 1, size_text(expected), size_text(least)));
}

std::string Budget::explain_shortfall(int64_t least) const {
  const int64_t named = least + least / 50;  // the next run may differ a little
  return fmt::format(
      "deepshard.memory_budget is {}, but the minimum-memory plan takes {} on a rank, so the "
      "smallest budget that can be met is \"{}MiB\". To need less: {}",
      size_text(config_.activations.budget), size_text(least), (named >> 20) + 1,
      ways_to_need_less(config_, params_, planner_));
}

/// Collective. Prints nothing if no region's mode has changed.
void Budget::print_plan(const std::string& heading) {
  const std::vector<std::string> stages =
      comm::gather_text(params_.mesh().pipeline(), describe_plan(planner_), "the memory plan");
  if (std::exchange(printed_, stages) == stages) return;
  log_(heading);
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const std::string indent = stages.size() > 1 ? fmt::format("  stage {}: ", stage) : "  ";
    std::istringstream lines(stages[stage]);
    for (std::string line; std::getline(lines, line);) log_(indent + line);
  }
}

}  // namespace deepshard::engine
