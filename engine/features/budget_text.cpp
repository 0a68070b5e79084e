#include <deepshard/engine/features/budget_text.h>
#include <fmt/ranges.h>

namespace deepshard::engine {
namespace {

/// Formats numbers as ranges, such as "1-4, 7".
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

std::string describe_plan(const activation::Planner& planner) {
  using activation::Mode;
  const auto regions = planner.regions();
  if (regions.empty()) return "nothing to choose: no call of deepshard::checkpoint has been seen";
  std::map<Mode, std::vector<int64_t>> numbers;
  for (const auto& [region, subject] : regions) {
    const Mode mode = planner.plan().mode_of(region);
    numbers[mode == Mode::offload && !planner.offloads() ? Mode::recompute : mode].push_back(
        subject.number);
  }
  constexpr std::array kVerbs{"offload", "recompute", "keep"};
  std::string text;
  for (const auto& [mode, chosen] : numbers) {
    text += fmt::format("{} {} of {} regions: {}\n", kVerbs[static_cast<size_t>(mode)],
                        chosen.size(), regions.size(), as_ranges(chosen));
  }
  return text;
}

std::string ways_to_need_less(const Config& config, const zero::FlatParams& params,
                              const activation::Planner& planner) {
  const ActivationConfig& wanted = config.activations;
  const ZeroConfig& sharding = config.zero;
  const bool has_regions = !planner.regions().empty();
  const char* target = params.device().is_cpu() ? "nvme" : "cpu";
  const auto can_offload_further = [&](OffloadDevice place) {
    return place != OffloadDevice::nvme &&
           (params.device().is_cpu() || place != OffloadDevice::cpu);
  };
  std::vector<std::string> ways;
  const auto suggest = [&](bool helps, std::string way) {
    if (helps) ways.push_back(std::move(way));
  };
  suggest(!has_regions, "wrap the model's blocks in deepshard::checkpoint");
  suggest(config.batch.micro > 1,
          "lower train_micro_batch_size_per_gpu, and raise gradient_accumulation_steps");
  suggest(has_regions && wanted.selective, "turn deepshard.selective_recompute off");
  suggest(has_regions && wanted.regions > 0, "remove activation_checkpointing.number_checkpoints");
  suggest(has_regions && !planner.offloads(), "set deepshard.activation_offload_path");
  suggest(has_regions && params.mesh().tensor().size() > 1 && !wanted.partition,
          "turn activation_checkpointing.partition_activations on");
  suggest(params.mesh().data_and_sequence().size() > 1 && sharding.stage < 3,
          "raise zero_optimization.stage");
  suggest(sharding.stage == 3 && !params.shares_memory(),
          "lower zero_optimization.stage3_max_live_parameters");
  suggest(can_offload_further(sharding.offload_optimizer.device),
          fmt::format("set zero_optimization.offload_optimizer.device to {}, at stage 3", target));
  suggest(sharding.stage == 3 && can_offload_further(sharding.offload_param.device),
          fmt::format("set zero_optimization.offload_param.device to {}", target));
  suggest(sharding.stage > 0, "use more ranks");
  return fmt::format("{}", fmt::join(ways, "; "));
}

}  // namespace deepshard::engine
