#include <deepshard/comm/object_collectives.h>
#include <deepshard/engine/passes.h>

namespace deepshard::engine {
namespace {

ForwardOptions forward_options(const Features& features) {
  ForwardOptions options{.trains = at::GradMode::is_enabled()};
  features.call(&Feature::before_forward, options);
  return options;
}

}  // namespace

Passes::Passes(const Environment& environment, ShardedModel& model, OptimizerStepper& stepper,
               GradAccumulator& accumulator, const Features& features,
               const LossScaling& loss_scaling, FailureGuard& guard, PhaseTimers& timers,
               std::shared_ptr<activation::ActivationStore> store)
    : environment_(environment),
      model_(model),
      stepper_(stepper),
      accumulator_(accumulator),
      features_(features),
      loss_scaling_(loss_scaling),
      guard_(guard),
      timers_(timers),
      store_(std::move(store)) {}

void Passes::forward(const std::function<void()>& work) {
  const ForwardScope scope(*this);
  try {
    work();
  } catch (const std::exception& fault) {
    scope.note(fault);
    throw;
  }
}

void Passes::check_backward(const BackwardOptions& options) const {
  guard_.check_not_failed();
  accumulator_.check(options);
  features_.call(&Feature::check_backward, accumulator_);
}

void Passes::backward(const at::Tensor& loss, const BackwardOptions& options, bool last) {
  guard_.run(Phase::backward, [&] {
    const at::NoGradGuard no_grad;
    const Mesh& mesh = environment_.mesh;
    stepper_.unfreeze();
    const comm::CallLog::Scope logged(call_log());
    const PrecisionConfig& types = environment_.config.precision;
    const bool through_fp16 =
        types.fp16 || types.communication == DataType::fp16 || types.accumulation == DataType::fp16;
    if (accumulator_.is_empty())
      accumulator_.start(loss_factor(options), through_fp16, options, mesh);
    const auto factors = accumulator_.add_loss(loss, options.count);
    const BackwardPassInfo pass{loss, static_cast<double>(options.count.value_or(1)), factors.loss,
                                false};
    features_.call(&Feature::before_backward, pass);
    {
      const zero::GatherGuard gathering(model_.gatherer(), false);
      // A GPU's backward has a thread of its own, which the application's MPI may not allow.
      const torch_ext::BackwardThreadGuard thread(mesh.world().supports_async());
      // A custom function's backward may use an argument that its forward has not cast.
      const precision::MixedTypeGuard mixed(model_.batch_norm());
      model_.gradients().add(loss, factors, options.retain_graph, last, options.count.value_or(1));
      gathering.finish();
    }
    features_.call(&Feature::after_backward);
    model_.gatherer().end_cycle();
    store_->finish_transfers();
    model_.grad_guard().arm();
  });
  environment_.log_lines(store_->log().take_lines());
}

void Passes::end_micro_batch() {
  accumulator_.end_micro_batch();
  model_.grad_guard().disarm();
}

ForwardPass::ForwardPass(Passes& passes)
    : passes_(passes),
      options_(forward_options(passes.features_)),
      logged_(options_.trains ? passes.call_log() : nullptr),
      cpu_options_(passes.environment_.cpu_options),
      sequence_([&](torch_ext::ExecutionContext& context) {
        context.sequence = passes.environment_.sequence;
      }),
      gathering_(passes.model_.gatherer(), !options_.trains),
      mixed_types_(passes.model_.batch_norm()),
      autocast_(
          precision::autocast_type(passes.environment_.config.precision, passes.model_.device()),
          passes.model_.device()),
      checkpointing_(passes.store_, passes.model_.built().view, options_.planner),
      asserts_(options_.trains ? passes.stepper_.deferred_asserts() : nullptr) {
  if (options_.linear_mode) linear_.emplace(torch_ext::DispatchLevel::linear, options_.linear_mode);
  passes.environment_.log_lines(passes.store_->log().take_lines());
  passes.guard_.set_forward_fault({});
  passes.timers_.begin(Phase::forward);
}

void ForwardPass::note_fault(const std::exception& fault) const {
  passes_.guard_.set_forward_fault(comm::message_of(fault));
}

void ForwardPass::finish() const {
  passes_.timers_.end(Phase::forward);
  if (std::uncaught_exceptions() != exceptions_at_start_) return;
  gathering_.finish();
  passes_.model_.gatherer().finish_updates();
}

std::shared_ptr<activation::ActivationStore> make_activation_store(const Environment& environment,
                                                                   at::Device where) {
  const Config& config = environment.config;
  const Mesh& mesh = environment.mesh;
  // Gathers run ahead in the background, so they cannot share a group with the layers' own sums.
  const Group shard_group =
      config.activations.partition ? mesh.tensor().split(0, group_options(config)) : Group();
  ActivationConfig wanted = config.activations;
  // Recomputation can only be timed if the host waits for it.
  wanted.synchronize = wanted.synchronize || config.wall_clock_breakdown;
  wanted.offload = wanted.offload || wanted.budget > 0;  // for the regions that the planner picks
  std::shared_ptr<activation::ActivationStore> store;
  comm::fail_together(mesh.world(), [&] {
    store = std::make_shared<activation::ActivationStore>(wanted, where, shard_group);
  });
  environment.log_lines(store->log().take_lines());
  return store;
}

}  // namespace deepshard::engine
