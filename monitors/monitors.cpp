#include <deepshard/comm/object_collectives.h>
#include <deepshard/monitors/monitors.h>
#include <fmt/ranges.h>

#include <numeric>
#include <ranges>

namespace deepshard::monitors {

Monitors::Monitors(const Config& config, Group world, const ModelView& model, Log log)
    : config_(config), world_(std::move(world)), model_(model), log_(std::move(log)) {
  comm::fail_together(world_, [&] {
    if (world_.rank() != 0) return;
    if (config.tensorboard.enabled) sinks_.push_back(open_event_file(config.tensorboard));
    if (config.csv_monitor.enabled) sinks_.push_back(open_csv_files(config.csv_monitor));
    if (config.flops_profiler.enabled && !config.flops_profiler.output_file.empty())
      OutputFile(config.flops_profiler.output_file, std::ios::app).write("");
  });
  if (!config.timeline.path.empty())
    timeline_ = std::make_unique<Timeline>(config.timeline.path, world_);
  if (config.comms_logger.enabled && world_.rank() == 0)
    comms_ = std::make_unique<CommsLog>(config.comms_logger);
  advance_profile(0);
}

Monitors::~Monitors() {
  if (std::uncaught_exceptions() > 0) return;
  try {
    if (config_.flops_profiler.enabled && steps_ <= config_.flops_profiler.profile_step)
      log_(
          fmt::format("warning: flops_profiler.profile_step: the run ended after {} steps, before "
                      "the one to profile",
                      steps_));
    if (!comms_) return;
    print(comms_->flush());
    print(comms_->summary());
  } catch (...) {  // NOLINT(bugprone-empty-catch): the log itself has failed
  }
}

void Monitors::record(const Update& update, int64_t samples) {
  std::vector<Scalar> scalars{
      {"train_loss", update.loss}, {"lr", update.lr}, {"grad_norm", update.grad_norm}};
  if (update.loss_scale) scalars.push_back({"loss_scale", *update.loss_scale});
  if (update.gain) scalars.push_back({"gain", *update.gain});
  if (update.aux_loss) scalars.push_back({"aux_loss", *update.aux_loss});
  double imbalance = 0;
  for (const std::vector<int64_t>& load : std::views::values(update.expert_load)) {
    const double mean =
        std::reduce(load.begin(), load.end(), 0.0) / static_cast<double>(load.size());
    if (mean > 0)
      imbalance = std::max(imbalance, static_cast<double>(std::ranges::max(load)) / mean);
  }
  if (imbalance > 0) scalars.push_back({"expert_imbalance", imbalance});
  std::erase_if(
      sinks_, [&](const auto& sink) { return !succeeds([&] { sink->write(samples, scalars); }); });
}

void Monitors::end_step(int64_t step) {
  ++steps_;
  advance_profile(step);
  if (comms_) print(comms_->flush());
  if (!timeline_) return;
  succeeds([&] { timeline_->flush(step); });
  if (steps_ == config_.timeline.steps) timeline_.reset();
}

void Monitors::resume_after(int64_t samples) {
  std::erase_if(sinks_,
                [&](const auto& sink) { return !succeeds([&] { sink->resume_after(samples); }); });
}

void Monitors::advance_profile(int64_t step) {
  const FlopsProfilerConfig& wanted = config_.flops_profiler;
  if (profile_) {
    const std::vector<std::string> lines = std::exchange(profile_, nullptr)->report(wanted, step);
    const auto write = [&] {
      OutputFile(wanted.output_file, std::ios::out)
          .write(fmt::format("{}\n", fmt::join(lines, "\n")));
    };
    if (wanted.output_file.empty() || !succeeds(write)) print(lines);
  }
  if (wanted.enabled && world_.rank() == 0 && steps_ == wanted.profile_step)
    profile_ = std::make_unique<FlopsProfile>(model_);
}

void Monitors::print(const std::vector<std::string>& lines) const {
  for (const std::string& line : lines) log_(line);
}

bool Monitors::succeeds(const std::function<void()>& writing) const {
  try {
    writing();
    return true;
  } catch (const comm::GroupError&) {
    throw;
  } catch (const Error& fault) {
    log_(fmt::format("warning: {}; training continues without it", fault.what()));
    return false;
  }
}

}  // namespace deepshard::monitors
