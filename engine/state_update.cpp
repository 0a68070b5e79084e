// The engine's part in an update.
//
// On an accelerator the host does not wait for the gradient's norm. It queues the update behind a
// gate that the device computes, and reads the figures during the next one. By then it needs them:
// a skipped update advances neither the schedule nor the optimizer's counts.
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/buffers.h>
#include <deepshard/engine/state.h>
#include <deepshard/torch_ext/autocast.h>

#include <cmath>

namespace deepshard {
namespace {

// Cached memory goes back to the system after this many updates without use.
constexpr int64_t kIdleUpdates = 4;
// Most mistakes show in the first updates, and an error then points at the call that made them.
constexpr int64_t kPromptUpdates = 2;

kernels::ClipOptions clip_options(const Config& config, const engine::HostStats& totals) {
  return {totals.unit, totals.count == 0 ? 0 : 1 / totals.count, totals.divisor(),
          config.gradient_clipping, !config.precision.bf16 || config.precision.check_grad_overflow};
}

void refuse_faults(engine::PendingStep& outcome, const Group& world) {
  if (!outcome.has_fault()) return;
  comm::fail_together(
      world,
      [&] {
        if (!outcome.own_fault().empty())
          fail("step {} was not applied: {}", outcome.update().step, outcome.own_fault());
      },
      "step: the checks");
}

}  // namespace

/// Otherwise the host needs each update's figures at once.
bool Engine::State::runs_ahead() const {
  return shards->supports_device_skip && shards->optimizer->supports_device_skip() && !scaler_ &&
         !adascale_ && !verifier_ && !config.wall_clock_breakdown && !config.flops_profiler.enabled;
}

std::shared_ptr<device::DeferredAsserts> Engine::State::deferred_asserts() const {
  return own_updates_ >= kPromptUpdates && runs_ahead() ? checks_ : nullptr;
}

std::shared_ptr<engine::PendingStep> Engine::State::update() {
  const at::NoGradGuard no_grad;
  shards->gatherer->end_cycle();
  const int64_t samples = window_.micro_batches() * config.batch.micro * mesh.data().size();
  const engine::HostStats totals =
      window_.close(*shards->gradients, *shards->params, shards->edits->inspect(*shards->model));
  catch_up();
  counters_.samples += samples;
  ++counters_.step;
  saver->stage_snapshot();
  if (totals.edited) shards->edits->accept();
  shards->frozen->check(totals.used, *checks_);
  engine::synchronize_buffers(*shards->model, config.local_buffers, mesh.data());
  settle_loaded_rates();
  const bool gated = runs_ahead();
  if (gated) compare_replicas();  // first, so that the gate hears of it

  const engine::DeviceStats measures =
      engine::measure(totals, *shards->gradients, *shards->params, *checks_);
  const kernels::ClipOptions rule = clip_options(config, totals);
  std::optional<double> gain;
  if (adascale_) gain = adascale_->hear(engine::measure_variance(totals, *shards->gradients, mesh));
  const engine::LRScheduler::Turn turn(*schedule_, counters_.position() + 1, gain.value_or(1));
  const config::Hyperparams& rates = turn.rates();
  const auto outcome = std::make_shared<engine::PendingStep>(
      Update{counters_.step, 0, rates.lr, 0, false,
             scaler_ ? std::optional(scaler_->scale()) : std::nullopt, gain},
      rule, measures, mesh);
  if (gated) {
    shards->update_if(kernels::decide_step_on_device(rule, measures.squares, measures.faults),
                      totals.used, rates);
  } else {
    update_now(*outcome, totals, rates);
    compare_replicas();
  }
  pending_ = {outcome, totals.used, gated};

  if (shards->fp8) advance_fp8();
  ++own_updates_;
  reporter.note_used(*shards->params, totals.used);
  shards->edits->forget();
  shards->gradients->clear();
  torch_ext::clear_autocast_cache();
  trim_cache(kIdleUpdates);
  return outcome;
}

void Engine::State::update_now(engine::PendingStep& outcome, const engine::HostStats& totals,
                               const config::Hyperparams& rates) {
  refuse_faults(outcome, mesh.world());
  const Update& result = outcome.update();
  if (verifier_) verifier_->check_gradients(totals, result);
  if (!result.skipped) {
    shards->update(totals.used, outcome.decision().gradient_scale, rates);
    if (verifier_) verifier_->check_update(rates);
  }
  if (scaler_ && totals.count != 0 && !scaler_->update(!std::isfinite(result.grad_norm))) {
    fail<comm::AllRanksError>(
        "the gradient of step {} is not finite even at the lowest loss scale, {}; lower the "
        "learning rate, or use bf16",
        counters_.step, scaler_->scale());
  }
}

void Engine::State::advance_fp8() {
  if (own_updates_ == 0) reporter.log_lines(shards->fp8->notes());
  shards->fp8->advance();
  shards->fp8->set_loss_factor(loss_factor());
}

void Engine::State::compare_replicas() {
  if (config.replica_check_interval == 0 || counters_.step % config.replica_check_interval != 0)
    return;
  const device::DeferredAssertsGuard late(deferred_asserts());
  shards->edits->require_equal_replicas();
}

/// Collective if a check has failed.
void Engine::State::catch_up() {
  if (!pending_) return;
  refuse_faults(*pending_->outcome, mesh.world());
  book_pending();
}

void Engine::State::book_pending() {
  if (const auto pending = std::exchange(pending_, std::nullopt)) book(*pending);
}

void Engine::State::book(const Pending& pending) {
  const Update& result = pending.outcome->update();
  if (!result.skipped) {
    const int64_t before = counters_.position();
    ++counters_.applied;
    counters_.lead += result.gain.value_or(1) - 1;
    const int64_t end = config.scheduler.total_steps;
    if (adascale_ && before < end && counters_.position() >= end)
      reporter.log_lines(
          {fmt::format("note: with AdaScale, step {} has reached the schedule's total_num_steps, "
                       "{}; training can end here",
                       result.step, end)});
  }
  if (result.skipped && pending.gated) shards->optimizer->undo_step_count(pending.used);
  saver->on_loss(result.loss);
  reporter.report(result);
  monitors_->record(result, counters_.samples);
}

/// The other ranks may be gone.
void Engine::State::finish_alone() noexcept {
  if (!pending_) return;
  engine::PendingStep& outcome = *pending_->outcome;
  try {
    if (!failure_ && std::uncaught_exceptions() == exceptions_at_start_) {
      try {
        *StepResult(pending_->outcome);
        book(*pending_);
      } catch (const std::exception& fault) {
        reporter.log_lines({"warning: " + comm::message_of(fault)});
      }
    }
    outcome.detach();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the log itself has failed
  }
}

}  // namespace deepshard
