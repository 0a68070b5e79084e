// The engine's part in an update.
//
// On an accelerator the host does not wait for the gradient's norm. It queues the update behind a
// gate that the device computes, and reads the figures during the next one. By then it needs them:
// a skipped update advances neither the schedule nor the optimizer's counts.
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/ambient_state.h>
#include <deepshard/engine/buffers.h>
#include <deepshard/engine/state.h>

#include <cmath>

namespace deepshard {
namespace {

// Cached memory goes back to the system after this many updates without use.
constexpr int64_t kIdleUpdates = 4;
// Most mistakes show in the first updates, and an error then points at the call that made them.
constexpr int64_t kPromptUpdates = 2;

device::GateRule gate_rule(const Config& config, const engine::Totals& totals) {
  return {totals.unit, totals.count == 0 ? 0 : 1 / totals.count, totals.divisor(),
          config.gradient_clipping, !config.precision.bf16 || config.precision.check_grad_overflow};
}

void refuse_faults(engine::Outcome& outcome, const Group& world) {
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
  return shards->obey_gates && shards->optimizer->obeys_gates() && !scaler_ && !adascale_ &&
         !verifier_ && !config.wall_clock_breakdown && !config.flops_profiler.enabled;
}

std::shared_ptr<device::LateChecks> Engine::State::late_checks() const {
  return own_updates_ >= kPromptUpdates && runs_ahead() ? checks_ : nullptr;
}

std::shared_ptr<engine::Outcome> Engine::State::update() {
  const at::NoGradGuard no_grad;
  shards->gatherer->end_cycle();
  const int64_t samples = window_.micro_batches() * config.batch.micro * mesh.data().size();
  const engine::Totals totals =
      window_.close(*shards->gradients, *shards->weights, shards->edits->inspect(*shards->model));
  catch_up();
  counters_.samples += samples;
  ++counters_.step;
  saver->secure();
  if (totals.edited) shards->edits->accept();
  shards->frozen->check(totals.used, *checks_);
  engine::synchronize_buffers(*shards->model, config.local_buffers, mesh.data());
  settle_loaded_rates();
  const bool gated = runs_ahead();
  if (gated) compare_replicas();  // first, so that the gate hears of it

  const engine::Measures measures =
      engine::measure(totals, *shards->gradients, *shards->weights, *checks_);
  const device::GateRule rule = gate_rule(config, totals);
  std::optional<double> gain;
  if (adascale_) gain = adascale_->hear(engine::measure_spread(totals, *shards->gradients, mesh));
  const engine::Schedule::Turn turn(*schedule_, counters_.position() + 1, gain.value_or(1));
  const config::Rates& rates = turn.rates();
  const auto outcome = std::make_shared<engine::Outcome>(
      Update{counters_.step, 0, rates.lr, 0, false,
             scaler_ ? std::optional(scaler_->scale()) : std::nullopt, gain},
      rule, measures, mesh);
  if (gated) {
    shards->update_if(device::judge_on_device(rule, measures.squares, measures.faults), totals.used,
                      rates);
  } else {
    update_now(*outcome, totals, rates);
    compare_replicas();
  }
  pending_ = {outcome, totals.used, gated};

  if (shards->fp8) advance_fp8();
  ++own_updates_;
  reporter.note_used(*shards->weights, totals.used);
  shards->edits->forget();
  shards->gradients->clear();
  device::forget_casts();
  trim_cache(kIdleUpdates);
  return outcome;
}

void Engine::State::update_now(engine::Outcome& outcome, const engine::Totals& totals,
                               const config::Rates& rates) {
  refuse_faults(outcome, mesh.world());
  const Update& result = outcome.update();
  if (verifier_) verifier_->check_gradients(totals, result);
  if (!result.skipped) {
    shards->update(totals.used, outcome.gate().gradient_scale, rates);
    if (verifier_) verifier_->check_update(rates);
  }
  if (scaler_ && totals.count != 0 && !scaler_->update(!std::isfinite(result.grad_norm))) {
    fail<comm::SharedError>(
        "the gradient of step {} is not finite even at the lowest loss scale, {}; lower the "
        "learning rate, or use bf16",
        counters_.step, scaler_->scale());
  }
}

void Engine::State::advance_fp8() {
  if (own_updates_ == 0) reporter.relay(shards->fp8->notes());
  shards->fp8->advance();
  shards->fp8->set_loss_factor(loss_factor());
}

void Engine::State::compare_replicas() {
  if (config.replica_check_interval == 0 || counters_.step % config.replica_check_interval != 0)
    return;
  const device::LateCheckScope late(late_checks());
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
      reporter.relay(
          {fmt::format("note: with AdaScale, step {} has reached the schedule's total_num_steps, "
                       "{}; training can end here",
                       result.step, end)});
  }
  if (result.skipped && pending.gated) shards->optimizer->retract(pending.used);
  saver->hear_loss(result.loss);
  reporter.report(result);
  monitors_->record(result, counters_.samples);
}

/// The other ranks may be gone.
void Engine::State::finish_alone() noexcept {
  if (!pending_) return;
  engine::Outcome& outcome = *pending_->outcome;
  try {
    if (!failure_ && std::uncaught_exceptions() == exceptions_at_start_) {
      try {
        *StepResult(pending_->outcome);
        book(*pending_);
      } catch (const std::exception& fault) {
        reporter.relay({"warning: " + comm::message_of(fault)});
      }
    }
    outcome.detach();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the log itself has failed
  }
}

}  // namespace deepshard
