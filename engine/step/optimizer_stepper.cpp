#include <deepshard/comm/monitor.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/step/optimizer_stepper.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/zero/optim/client_optimizer.h>
#include <deepshard/zero/optim/fused_optimizer.h>
#include <deepshard/zero/optim/muon_optimizer.h>

namespace deepshard::engine {
namespace {

// Cached memory goes back to the system after this many steps without use.
constexpr int64_t kUnusedSteps = 4;
// In this many first steps, asserts are not deferred, and each collective is compared before it is
// launched. Most mistakes show there, and an error then points at the call that made them.
constexpr int64_t kEagerAssertSteps = 2;

/// Returns the options that decide the optimizer's rule and its state.
OptimizerConfig kind_of_optimizer(const Environment& environment) {
  if (!environment.binding.param_groups) return environment.config.optimizer;
  const std::vector<ParamGroup> groups = environment.binding.param_groups();
  if (groups.empty()) return {.type = OptimizerType::sgd};
  return std::ranges::max_element(groups, {},
                                  [](const ParamGroup& group) { return group.options.momentum; })
      ->options;
}

std::unique_ptr<zero::ShardedOptimizer> make_optimizer(const Environment& environment,
                                                       const ShardedModel& model,
                                                       const OptimizerFactory& client) {
  zero::OffloadAllocators& allocators = *model.built().allocators;
  std::unique_ptr<zero::ShardedOptimizer> optimizer;
  comm::fail_together(environment.mesh.world(), [&] {
    if (!client && kind_of_optimizer(environment).type == OptimizerType::muon) {
      optimizer = std::make_unique<zero::MuonOptimizer>(model.params(), environment.config,
                                                        allocators.optimizer);
      return;
    }
    if (!client) {
      optimizer = std::make_unique<zero::FusedOptimizer>(
          model.params(), kind_of_optimizer(environment), environment.config, allocators.optimizer);
      return;
    }
    if (allocators.optimizer.offloads(model.device()) || allocators.params.offloads(model.device()))
      fail(
          "the application's optimizer cannot be offloaded; turn offload off, or use the config's "
          "optimizer");
    optimizer = std::make_unique<zero::ClientOptimizer>(model.params(), client);
  });
  return optimizer;
}

bool holds_on_all(const Group& group, bool holds) {
  return std::ranges::min(comm::gather_numbers(group, std::array<int64_t, 1>{holds ? 1 : 0},
                                               "the optimizers")) == 1;
}

kernels::ClipOptions clip_options(const Config& config, const HostStats& totals) {
  return {totals.unit, totals.count == 0 ? 0 : 1 / totals.count, totals.divisor(),
          config.gradient_clipping, !config.precision.bf16 || config.precision.check_grad_overflow};
}

void throw_if_faulty(PendingStep& result, const Group& world) {
  if (!result.has_fault()) return;
  comm::fail_together(
      world,
      [&] {
        if (!result.local_fault().empty())
          fail("step {} was not applied: {}", result.update().step, result.local_fault());
      },
      "step: the checks");
}

}  // namespace

OptimizerStepper::OptimizerStepper(const Environment& environment, ShardedModel& model,
                                   const Features& features, const Options& options)
    : environment_(environment),
      model_(model),
      features_(features),
      optimizer_(make_optimizer(environment, model, options.optimizer)),
      supports_device_skip_(
          holds_on_all(environment.mesh.pipeline(), optimizer_->supports_device_skip())),
      // NCCL's watchdog thread must be able to ask the other ranks why a logged call hangs.
      can_log_calls_(holds_on_all(environment.mesh.world(),
                                  environment.mesh.world().size() > 1 && !model.device().is_cpu() &&
                                      environment.mesh.world().supports_async())),
      scheduler_(environment, model, options.schedule, *optimizer_) {}

void OptimizerStepper::begin(Step& step) {
  settle_loaded_lr();
  counters_.samples +=
      step.totals.micro_batches * environment_.config.batch.micro * environment_.mesh.data().size();
  ++counters_.step;
  step.counters = counters_;
  step.is_async = is_async();
  step.asserts = deferred_asserts();
}

void OptimizerStepper::prepare(Step& step) {
  const DeviceStats stats = measure(step.totals, model_.gradients(), model_.params(), *asserts_);
  const kernels::ClipOptions clipping = clip_options(environment_.config, step.totals);
  const LRScheduler::LRGuard& scheduled = step.lr_guard.emplace(
      scheduler_, counters_.position() + 1, step.lr_gain.value_or(1), step.totals.used);
  step.param_options = scheduled.by_param();
  step.result = std::make_shared<PendingStep>(
      Update{counters_.step, 0, scheduled.lr(), 0, false, step.loss_scale, step.lr_gain,
             step.aux_loss, step.expert_load},
      clipping, stats, environment_.mesh);
  if (step.is_async) {
    step.decision = kernels::decide_step_on_device(clipping, stats.squares, stats.faults);
  } else {
    throw_if_faulty(*step.result, environment_.mesh.world());
  }
}

void OptimizerStepper::compare_calls(const std::string& label) const {
  if (comm::CallLog* log = call_log()) log->compare(environment_.mesh.world(), label);
}

void OptimizerStepper::apply(Step& step) {
  const std::vector<bool>& used = step.totals.used;
  if (step.is_async || !step.result->update().skipped) {
    optimizer_->step({model_.gradients().buckets(), used, step.param_options,
                      step.is_async ? 0 : step.result->decision().gradient_scale, step.decision});
    model_.all_gather_params(used, step.is_async);
  } else if (optimizer_->client() != nullptr && counters_.applied == 0) {
    step.is_typical = false;  // such an optimizer makes its state in its first step
  }
  pending_ = {step.result, used, step.is_async};
  ++process_steps_;
  model_.gradients().clear();
  torch_ext::clear_autocast_cache();
  environment_.trim_cache(kUnusedSteps);
}

void OptimizerStepper::commit_pending() {
  if (!pending_) return;
  throw_if_faulty(*pending_->result, environment_.mesh.world());
  if (const auto pending = std::exchange(pending_, std::nullopt)) commit(*pending);
}

void OptimizerStepper::commit(const Pending& pending) {
  const Update& update = pending.result->update();
  if (!update.skipped) {
    ++counters_.applied;
    counters_.lead += update.gain.value_or(1) - 1;
  } else if (pending.is_async) {
    optimizer_->undo_step_count(pending.used);
  }
  features_.call(&Feature::on_commit, update, counters_);
}

void OptimizerStepper::shut_down(bool commits) noexcept {
  const std::optional<Pending> pending = std::exchange(pending_, std::nullopt);
  if (!pending) return;
  const Pending& last = *pending;
  try {
    try {
      if (commits) {
        *StepResult(last.result);  // throws if a deferred assert has failed
        commit(last);
      }
    } catch (const std::exception& fault) {
      environment_.log("warning: " + comm::message_of(fault));
    }
    last.result->detach();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the log itself has failed
  }
}

void OptimizerStepper::unfreeze(const std::vector<bool>& also) {
  for (const size_t bucket : model_.unfreeze(also)) optimizer_->unfreeze(bucket);
}

void OptimizerStepper::settle_loaded_lr() {
  if (!optimizer_->undo_repeated_decay()) return;
  environment_.log(
      fmt::format("note: a scheduler has repeated the decay that the loaded learning rates already "
                  "had; it counts once, so the learning rate is {}",
                  optimizer_->client()->param_groups().front().options().get_lr()));
}

std::shared_ptr<device::DeferredAsserts> OptimizerStepper::deferred_asserts() const {
  return process_steps_ >= kEagerAssertSteps && is_async() ? asserts_ : nullptr;
}

comm::CallLog* OptimizerStepper::call_log() const {
  if (!can_log_calls_) return nullptr;
  return comm::monitor_of(environment_.mesh.world())->call_log().get();
}

}  // namespace deepshard::engine
