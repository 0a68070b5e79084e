#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/engine/step/lr_scheduler.h>
#include <deepshard/engine/step/pending_step.h>

namespace deepshard::engine {

/// One optimizer step, as it passes through Engine::Impl::optimizer_step.
struct Step {
  // From `after_reduce` on.
  HostStats totals{};
  checkpoints::Counters counters{};  ///< `step` and `samples` already count this step
  /// The device decides whether to skip the step, and the host learns of it during the next one.
  bool is_async = false;
  std::shared_ptr<device::DeferredAsserts> asserts{};  ///< null while checks are made at once

  // Features may set these in `after_reduce`.
  std::optional<double> lr_gain{};
  std::optional<double> loss_scale{};
  bool is_typical = true;  ///< whether its memory is that of the steps to come

  // From `before_update` on.
  config::Hyperparams hyperparams{};
  std::shared_ptr<PendingStep> result{};  ///< reading it waits for the device
  at::Tensor decision{};                  ///< if it is asynchronous
  std::optional<LRScheduler::Turn> lr_guard{};
};

}  // namespace deepshard::engine
