#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/engine/budget.h>
#include <fmt/ranges.h>

#include <sstream>

namespace deepshard::engine {
namespace {

using activation::Mode;

std::string size_text(int64_t bytes) { return config::in_binary_units(static_cast<double>(bytes)); }

/// A budget that holds such a peak, also when the next run differs a little.
std::string budget_for(int64_t peak) {
  return fmt::format("\"{}MiB\"", ((peak + peak / 50) >> 20) + 1);
}

activation::Planner::Ranks planning_ranks(const Config& config, const Mesh& mesh,
                                          bool gathers_in_step) {
  const Group stage = mesh.stage().split(0, group_options(config));
  return {stage, gathers_in_step ? stage : mesh.tensor()};
}

/// Such as "1-4, 7".
std::string as_ranges(std::vector<int64_t> numbers) {
  numbers.erase(std::ranges::unique(numbers).begin(), numbers.end());
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? fmt::format("{}", numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::format("{}", fmt::join(ranges, ", "));
}

}  // namespace

Budget::Budget(const Config& config, const Mesh& mesh, at::Device where, bool offloads,
               bool gathers_in_step, Log log)
    : config_(config),
      mesh_(mesh),
      device_(where),
      log_(std::move(log)),
      planner_(config.activations.budget, where, offloads,
               planning_ranks(config, mesh, gathers_in_step)) {}

void Budget::end_update(int64_t step, bool typical) {
  const activation::Planner::Review review = planner_.end_update(typical);
  const std::array mine{review.peak, int64_t{review.planned ? 1 : 0}, review.least,
                        review.expected};
  std::array most = mine;
  const std::vector<int64_t> all =
      comm::gather_numbers(mesh_.pipeline(), mine, "the memory budget");
  for (size_t i = 0; i < all.size(); ++i) most[i % 4] = std::max(most[i % 4], all[i]);
  const auto [peak, planned, least, expected] = most;

  const int64_t budget = config_.activations.budget;
  if (planned != 0 && !std::exchange(has_planned_, true) && least > budget) {
    fail<comm::SharedError>(
        "deepshard.memory_budget is {}, but the leanest plan takes {} on a rank, so the smallest "
        "budget that can be met is {}. To need less: {}",
        size_text(budget), size_text(least), budget_for(least), remedies());
  }
  if (peak > std::max(budget, warned_at_ + warned_at_ / 20)) {
    warned_at_ = peak;
    log_(
        fmt::format("warning: step {} took {} on a rank, which is over deepshard.memory_budget, {}",
                    step, size_text(peak), size_text(budget)));
  }
  if (planned == 0) return;
  const std::vector<std::string> stages =
      comm::gather_text(mesh_.pipeline(), describe_plan(), "the memory plan");
  std::string description;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    std::istringstream lines(stages[stage]);
    for (std::string line; std::getline(lines, line);)
      description += stages.size() > 1 ? fmt::format("  stage {}: {}\n", stage, line)
                                       : fmt::format("  {}\n", line);
  }
  if (std::exchange(description_, description) == description) return;
  log_(fmt::format(
      "the plan for a memory budget of {}, from step {}: a peak of {}; the leanest has {}",
      size_text(budget), step + 1, size_text(expected), size_text(least)));
  std::istringstream lines(description);
  for (std::string line; std::getline(lines, line);) log_(line);
}

std::string Budget::describe_plan() const {
  const auto subjects = planner_.subjects();
  if (subjects.empty()) return "nothing to choose: no call of deepshard::checkpoint has been seen";
  std::map<Mode, std::vector<int64_t>> numbers;
  for (const auto& [region, subject] : subjects) {
    const Mode mode = planner_.plan().mode_of(region);
    numbers[mode == Mode::offload && !planner_.offloads() ? Mode::recompute : mode].push_back(
        subject.number);
  }
  constexpr std::array kVerbs{"offload", "recompute", "keep"};
  std::string text;
  for (const auto& [mode, chosen] : numbers) {
    text += fmt::format("{} {} of {} regions: {}\n", kVerbs[static_cast<size_t>(mode)],
                        chosen.size(), subjects.size(), as_ranges(chosen));
  }
  return text;
}

std::string Budget::remedies() const {
  const ActivationConfig& wanted = config_.activations;
  const ZeroConfig& zero = config_.zero;
  const bool has_regions = !planner_.subjects().empty();
  const char* away = device_.is_cpu() ? "nvme" : "cpu";
  const auto stays = [&](OffloadDevice place) {
    return place != OffloadDevice::nvme && (device_.is_cpu() || place != OffloadDevice::cpu);
  };
  std::vector<std::string> ways;
  const auto offer = [&](bool helps, std::string way) {
    if (helps) ways.push_back(std::move(way));
  };
  offer(!has_regions, "wrap the model's blocks in deepshard::checkpoint");
  offer(config_.batch.micro > 1,
        "lower train_micro_batch_size_per_gpu, and raise gradient_accumulation_steps");
  offer(has_regions && wanted.selective, "turn deepshard.selective_recompute off");
  offer(has_regions && wanted.regions > 0, "remove activation_checkpointing.number_checkpoints");
  offer(has_regions && !planner_.offloads(), "set deepshard.activation_offload_path");
  offer(has_regions && mesh_.tensor().size() > 1 && !wanted.partition,
        "turn activation_checkpointing.partition_activations on");
  offer(mesh_.data().size() > 1 && zero.stage < 3, "raise zero_optimization.stage");
  offer(zero.stage == 3, "lower zero_optimization.stage3_max_live_parameters");
  offer(stays(zero.offload_optimizer.device),
        fmt::format("set zero_optimization.offload_optimizer.device to {}, at stage 3", away));
  offer(zero.stage == 3 && stays(zero.offload_param.device),
        fmt::format("set zero_optimization.offload_param.device to {}", away));
  offer(zero.stage > 0, "use more ranks");
  return fmt::format("{}", fmt::join(ways, "; "));
}

}  // namespace deepshard::engine
