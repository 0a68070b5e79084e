#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/schedule.h>
#include <deepshard/launcher/config/commands.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace deepshard::launcher {
namespace {

std::string describe_origin(const Setting& setting, const Resolution& written) {
  using enum Setting::Origin;
  if (setting.origin == file) return fmt::format("line {}", setting.line);
  const Setting* in_file = written.find(setting.key);
  if (setting.origin == automatic)
    return setting.line > 0 ? fmt::format(R"("auto", line {})", setting.line) : "the command";
  if (setting.origin == override)
    return in_file != nullptr && in_file->origin == override ? "--set" : "the command";
  return setting.origin == fallback ? "default" : "derived";
}

void print_settings(const Resolution& resolution, const Resolution& written) {
  size_t width = 0;
  for (const Setting& setting : resolution.settings) width = std::max(width, setting.key.size());
  fmt::print("{:<{}}  {:<14}  {:<16}  {}\n", "key", width, "value", "from", "taken by");
  for (const Setting& setting : resolution.settings) {
    fmt::print("{:<{}}  {:<14.60}  {:<16}  {}\n", setting.key, width, printable(setting.value),
               describe_origin(setting, written),
               setting.subsystem.empty()               ? "nothing"
               : setting.subsystem == "config_schemas" ? "schedule"
                                                       : setting.subsystem);
  }
}

/// Returns a number of steps that is enough to show the schedule's shape.
int64_t natural_length(const SchedulerConfig& s) {
  return std::max({int64_t{100}, s.total_steps, s.total_steps > 0 ? 0 : 2 * s.warmup_steps,
                   4 * s.step_size, s.first_steps + s.second_steps + 2 * s.decay_steps});
}

void plot_learning_rate(const Config& config, int64_t steps) {
  constexpr int64_t kRows = 9;
  const int64_t columns = std::min<int64_t>(60, steps);
  std::vector<double> lrs(columns);
  for (int64_t column = 0; column < columns; ++column) {
    const double share =
        static_cast<double>(column) / static_cast<double>(std::max<int64_t>(1, columns - 1));
    lrs[column] = config::hyperparams_at(config.optimizer, config.scheduler,
                                         1 + std::llround(share * static_cast<double>(steps - 1)))
                      .lr;
  }
  const double highest = std::ranges::max(lrs);
  fmt::print("\nThe learning rate, by step:\n");
  for (int64_t row = kRows - 1; row >= 0; --row) {
    std::string line;
    for (const double lr : lrs)
      line += std::llround((highest > 0 ? lr / highest : 0) * (kRows - 1)) == row ? '*' : ' ';
    line.erase(line.find_last_not_of(' ') + 1);
    fmt::print(
        "{:>10} |{}\n",
        row % 4 == 0 ? fmt::format("{:.3g}", highest * static_cast<double>(row) / (kRows - 1)) : "",
        line);
  }
  fmt::print("{:>10} +{}\n{:>13}{:>{}}\n", "", std::string(columns, '-'), 1, steps,
             std::max<int64_t>(columns - 1, 2));
}

}  // namespace

PreparedConfig prepare_config(ConfigSource source, const RunArguments& arguments,
                              int64_t world_size) {
  PreparedConfig prepared{std::move(source), {.world_size = world_size}};
  for (const std::string& assignment : arguments.overrides) prepared.source.set(assignment);
  if (arguments.flags.warmup_ratio && !arguments.flags.steps)
    fail("--warmup-ratio requires --steps");
  prepared.follows_recipe =
      config::apply_trainer_flags(arguments.flags, prepared.source, prepared.options);
  return prepared;
}

int explain(const RunArguments& arguments, int64_t world_size) {
  ConfigSource written(arguments.config);
  const auto [source, options, follows_recipe] = prepare_config(written, arguments, world_size);
  for (const std::string& assignment : arguments.overrides) written.set(assignment);
  const Resolution resolution = resolve(source, options);
  if (!print_findings(resolution, source.name(), arguments.verbose)) return kFailed;
  fmt::print("On {} rank{}:\n", world_size, world_size == 1 ? "" : "s");
  print_settings(resolution, resolve(written, {}));
  const SchedulerConfig& scheduler = resolution.config.scheduler;
  const bool decays = scheduler.type == SchedulerType::warmup_decay ||
                      scheduler.type == SchedulerType::warmup_cosine ||
                      scheduler.trainer_type == TrainerSchedule::linear ||
                      scheduler.trainer_type == TrainerSchedule::cosine;
  if (decays && scheduler.total_steps == 0) {
    fmt::print("\nThe schedule's length is \"auto\"; pass --steps to see it.\n");
  } else {
    plot_learning_rate(resolution.config,
                       arguments.flags.steps.value_or(natural_length(scheduler)));
  }
  return 0;
}

}  // namespace deepshard::launcher
