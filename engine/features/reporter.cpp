#include <deepshard/comm/object_collectives.h>
#include <deepshard/engine/features/reporter.h>
#include <fmt/ranges.h>

#include <cmath>

namespace deepshard::engine {

void Reporter::after_update(const Step& step) {
  const std::vector<bool>& used = step.totals.used;
  constexpr int kWatchedSteps = 3;
  constexpr size_t kMostNamed = 20;
  if (steps_watched_ == kWatchedSteps) return;
  ever_used_.resize(used.size());
  std::vector<std::string> unused;
  for (size_t i = 0; i < used.size(); ++i) {
    ever_used_[i] = ever_used_[i] || used[i];
    if (!ever_used_[i] && params_.tensors()[i].requires_grad())
      unused.emplace_back(params_.params()[i].name());
  }
  if (++steps_watched_ < kWatchedSteps) return;
  unused = comm::gather_names(params_.mesh().pipeline(), unused, "the unused parameters");
  if (unused.empty()) return;
  log_(
      fmt::format("warning: {} of the trainable parameters got no gradient in the first {} steps: "
                  "{}{}; freeze them if that is meant",
                  unused.size(), kWatchedSteps,
                  fmt::join(std::span(unused).first(std::min(unused.size(), kMostNamed)), ", "),
                  unused.size() > kMostNamed ? ", ..." : ""));
}

void Reporter::on_commit(const Update& update, const checkpoints::Counters& /*counters*/) {
  const ActivationConfig& wanted = config_.activations;
  if (!std::exchange(has_reported_, true) && !checkpointing_.has_regions() && wanted.budget == 0 &&
      (wanted.enabled || wanted.selective || !wanted.offload_path.empty())) {
    log_(wanted.enabled
             ? "warning: activation_checkpointing has no effect: the model has not "
               "called deepshard::checkpoint inside Engine::forward"
             : "warning: the activation checkpointing settings under deepshard have no effect: "
               "nothing was recomputed; built-in models need an activation_checkpointing block");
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
      return timers_.take_milliseconds(phase) / static_cast<double>(period);
    };
    log_(fmt::format("step {}: forward {:.1f} ms, backward {:.1f} ms, update {:.1f} ms",
                     update.step, take(Phase::forward), take(Phase::backward),
                     take(Phase::update)));
  }
}

}  // namespace deepshard::engine
