#include <deepshard/common/fail.h>
#include <deepshard/engine/features/adascale.h>
#include <deepshard/engine/features/budget.h>
#include <deepshard/engine/features/monitoring.h>
#include <deepshard/engine/features/replica_check.h>
#include <deepshard/engine/features/reporter.h>
#include <deepshard/engine/impl.h>

namespace deepshard {

using engine::Feature;
using engine::Phase;

/// docs/design/architecture.md describes these lines in the same order.
StepResult Engine::Impl::optimizer_step() {
  engine::Step step;
  guard.run(Phase::update, [&] {
    const at::NoGradGuard no_grad;
    const comm::CallLog::Scope logged(stepper.call_log());
    step.totals = accumulator.reduce(model);  // the last gradients, and the counts
    stepper.commit_pending();                 // a GPU's previous step
    checkpoints->before_mutation();
    stepper.begin(step);
    model.synchronize(step.totals.edited, step.totals.used, stepper.asserts());
    features.call(&Feature::after_reduce, step);   // AdaScale, and the experts' load
    stepper.prepare(step);                         // the norm, and the learning rate
    features.call(&Feature::before_update, step);  // verify
    stepper.compare_calls();                       // a steady step's one digest
    stepper.apply(step);                           // clip, update and all-gather
    features.call(&Feature::after_update, step);   // the loss scale, FP8 and the budget
    model.changes().forget();                      // the update is not an edit by the application
  });
  step.lr_guard.reset();
  if (!step.is_async) stepper.commit_pending();
  features.call(&Feature::after_step, step);  // the monitors
  return StepResult(step.result);
}

Engine::Impl::Impl(std::unique_ptr<const engine::Environment> shared,
                   const Engine::ViewFactory& factory, const Options& options)
    : environment(std::move(shared)),
      model(factory, *environment, options.verbose),
      timers(environment->config.wall_clock_breakdown ? std::optional(model.device())
                                                      : std::nullopt),
      guard(*environment, timers, model),
      stepper(*environment, model, features, options) {
  const auto store = engine::make_activation_store(*environment, model.device());
  add_features(options, *store);
  passes = std::make_unique<engine::Passes>(*environment, model, stepper, accumulator, features,
                                            *loss_scaling, guard, timers, store);
  if (model.built().stage)
    executor = std::make_unique<engine::PipelineExecutor>(*environment, model, *passes, accumulator,
                                                          *verify, *balance, guard);
}

/// Adds the features. Their hooks run in this order, which is therefore also the order of their
/// collectives.
void Engine::Impl::add_features(const Options& options, activation::ActivationStore& store) {
  const engine::Environment& shared = *environment;
  const Config& config = shared.config;
  verify =
      &features.add<engine::Verify>(shared, model, stepper, features, guard, options.optimizer);
  if (config.adascale.enabled) features.add<engine::AdaScale>(shared, model.gradients());
  balance = &features.add<engine::ExpertBalance>(shared, model);
  loss_scaling = &features.add<engine::LossScaling>(config, model.device());
  if (config.replica_check_interval > 0)
    features.add<engine::ReplicaCheck>(config.replica_check_interval, model.changes());
  if (config.fp8.enabled)
    fp8 = &features.add<engine::Fp8Layers>(shared, model.params(), *loss_scaling);
  features.add<engine::Reporter>(shared, model.params(), timers, store.log());
  if (config.activations.budget > 0) features.add<engine::Budget>(shared, model, store.offloads());
  features.add<engine::Monitoring>(shared, model.view());
  // A checkpoint that has failed must be seen even without a log.
  const Log log = options.log || shared.mesh.world().rank() != 0 ? shared.log : log_to_stderr;
  checkpoints = &features.add<engine::CheckpointManager>(shared, model, stepper, accumulator,
                                                         features, guard, log);
}

Engine::Impl::~Impl() {
  stepper.shut_down(guard.shut_down());
  features.clear();
}

void Engine::Impl::add_gradient(const at::Tensor& loss, const BackwardOptions& options) {
  passes->check_backward(options);
  if (options.count != 0 && (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()))
    fail("backward needs a loss of one element that was computed with gradients enabled");
  // A rank without samples may still have to take part in the others' gathers and statistics.
  const bool runs = options.count != 0 ||
                    (model.passes_are_collective() && loss.defined() && loss.requires_grad());
  passes->backward(runs ? loss : at::Tensor(), options,
                   accumulator.micro_batches() + 1 == environment->config.batch.accumulation);
}

engine::PipelineExecutor& Engine::Impl::pipeline() const {
  guard.check_not_failed();
  if (!executor)
    fail("the model is not a deepshard::Pipeline; train it with forward, backward and step");
  return *executor;
}

void Engine::Impl::refuse_pipeline(std::string_view call) const {
  if (executor) fail("{} does not apply to a Pipeline; use train_batch or verify_batch", call);
}

}  // namespace deepshard
