#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/engine/step/lr_scheduler.h>
#include <deepshard/engine/step/pending_step.h>

namespace deepshard::engine {

/// One optimizer step, as it passes through Engine::Impl::optimizer_step.
struct Step {
  // These are valid from `after_reduce` on.
  HostStats totals{};
  checkpoints::Counters counters{};  ///< `step` and `samples` already count this step
  /// The device decides whether to skip the step, and the host learns of it during the next one.
  bool is_async = false;
  std::shared_ptr<device::DeferredAsserts> asserts{};  ///< null while asserts are not deferred

  // Features may set these in `after_reduce`.
  std::optional<double> lr_gain{};
  std::optional<double> loss_scale{};
  std::optional<double> aux_loss{};
  std::map<std::string, std::vector<int64_t>> expert_load{};
  bool is_typical = true;  ///< whether later steps will use as much memory

  // These are valid from `before_update` on.
  std::vector<OptimizerConfig> param_options{};  ///< by parameter
  std::shared_ptr<PendingStep> result{};         ///< reading it waits for the device
  at::Tensor decision{};                         ///< on the device; only for an asynchronous step
  std::optional<LRScheduler::LRGuard> lr_guard{};
};

}  // namespace deepshard::engine
