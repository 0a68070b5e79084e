
#include <deepshard/comm/object_collectives.h>
#include <deepshard/device/streams.h>
#include <deepshard/engine/features/reporter.h>
#include <fmt/ranges.h>

#include <cmath>

namespace deepshard::engine {

Reporter::Reporter(const Config& config, Log log) : config_(config), log_(std::move(log)) {}

void Reporter::begin(Phase phase) {
  Timer& timer = timers_[static_cast<size_t>(phase)];
  if (timer.depth++ > 0) return;
  timer.start = Clock::now();
  timer.span = std::make_unique<TraceSpan>(TraceEvent::Kind::compute,
                                           kPhaseNames[static_cast<size_t>(phase)]);
}

void Reporter::end(Phase phase) {
  Timer& timer = timers_[static_cast<size_t>(phase)];
  if (--timer.depth > 0) return;
  if (config_.wall_clock_breakdown && std::uncaught_exceptions() == 0) device::synchronize(device_);
  timer.total += Clock::now() - timer.start;
  timer.span.reset();
}

void Reporter::log_lines(const std::vector<std::string>& lines) const {
  for (const std::string& line : lines) log_(line);
}

void Reporter::note_used(const zero::FlatParams& params, const std::vector<bool>& used) {
  constexpr int kWatchedUpdates = 3;
  constexpr size_t kMostNamed = 20;
  if (updates_watched_ == kWatchedUpdates) return;
  ever_used_.resize(used.size());
  std::vector<std::string> idle;
  for (size_t i = 0; i < used.size(); ++i) {
    ever_used_[i] = ever_used_[i] || used[i];
    if (!ever_used_[i] && params.tensors()[i].requires_grad())
      idle.emplace_back(params.params()[i].name());
  }
  if (++updates_watched_ < kWatchedUpdates) return;
  idle = comm::gather_names(params.mesh().pipeline(), idle, "the unused weights");
  if (idle.empty()) return;
  log_(
      fmt::format("warning: {} of the trainable weights got no gradient in the first {} updates: "
                  "{}{}; freeze them if that is meant",
                  idle.size(), kWatchedUpdates,
                  fmt::join(std::span(idle).first(std::min(idle.size(), kMostNamed)), ", "),
                  idle.size() > kMostNamed ? ", ..." : ""));
}

void Reporter::report(const Update& update) {
  const ActivationConfig& wanted = config_.activations;
  if (!std::exchange(has_reported_, true) && regions_ == 0 && wanted.budget == 0 &&
      (wanted.enabled || wanted.selective || !wanted.offload_path.empty())) {
    log_(wanted.enabled ? "warning: activation_checkpointing has no effect: the model has not "
                          "called deepshard::checkpoint inside Engine::forward"
                        : "warning: the recompute settings under deepshard have no effect: nothing "
                          "was recomputed; built-in models need an activation_checkpointing block");
  }
  if (update.skipped && update.loss_scale && !std::isfinite(update.grad_norm)) {
    log_(fmt::format("step {} was skipped: its gradient overflowed at a loss scale of {}",
                     update.step, *update.loss_scale));
  } else if (update.skipped) {
    log_(fmt::format(
        "warning: step {} was skipped: {}", update.step,
        std::isfinite(update.grad_norm) ? "all its counts were 0" : "its gradient is not finite"));
  }
  const int64_t period = config_.steps_per_print.value_or(1);
  if (update.step % period != 0) return;
  if (config_.steps_per_print) {
    log_(fmt::format("step {}: loss {:.4f}, lr {:.3g}, gradient norm {:.3g}", update.step,
                     update.loss, update.lr, update.grad_norm));
  }
  if (config_.wall_clock_breakdown) {
    const auto take = [&](Phase phase) {
      const auto total = std::exchange(timers_[static_cast<size_t>(phase)].total, {});
      return std::chrono::duration<double, std::milli>(total).count() / static_cast<double>(period);
    };
    log_(fmt::format("step {}: forward {:.1f} ms, backward {:.1f} ms, update {:.1f} ms",
                     update.step, take(Phase::forward), take(Phase::backward),
                     take(Phase::update)));
  }
}

}  // namespace deepshard::engine
