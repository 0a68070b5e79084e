#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/determinism.h>
#include <deepshard/engine/state.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/precision/casts.h>
#include <deepshard/precision/mixed_types.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <deepshard/zero/gather/gather_guard.h>

namespace deepshard {
namespace {

using engine::Phase;

std::shared_ptr<activation::ActivationStore> make_store(const Config& config, const Mesh& mesh,
                                                        at::Device where) {
  // Gathers run ahead in the background, so they cannot share a group with the layers' own sums.
  const Group sharers = config.activations.partition
                            ? mesh.tensor().split(0, engine::group_options(config))
                            : Group();
  ActivationConfig wanted = config.activations;
  wanted.synchronize = wanted.synchronize || config.wall_clock_breakdown;  // to time the replays
  wanted.offload = wanted.offload || wanted.budget > 0;  // for the regions that it chooses
  std::shared_ptr<activation::ActivationStore> store;
  comm::fail_together(mesh.world(), [&] {
    store = std::make_shared<activation::ActivationStore>(wanted, where, sharers);
  });
  return store;
}

}  // namespace

Engine::State::State(const Factory& factory, const ConfigSource& source, const Options& options,
                     const Group& world)
    : agreement(engine::resolve_config(source, options, world)),
      mesh(world,
           {.tensor = std::max(1, static_cast<int>(config.tensor_parallel)),
            .pipeline = config.pipeline.depth()},
           engine::group_options(config)),
      cpu_options(engine::cpu_options_of(config, engine::thread_count(config.cpu, mesh.world()))),
      determinism(config.deterministic ? device::require_determinism() : nullptr),
      reporter(config, agreement.log),
      client_optimizer_(options.optimizer) {
  const Log& log = agreement.log;
  engine::self_test_hooks(config, mesh.world());
  const kernels::CpuOptionsGuard cpu_guard(cpu_options);
  shards = std::make_unique<engine::ShardedModel>(factory, config, mesh, options, log);
  const at::Device where = shards->device;
  reporter.follow(where);
  store = make_store(config, mesh, where);
  reporter.log_lines(store->log().take_lines());
  if (config.activations.budget > 0)
    budget = std::make_unique<engine::Budget>(config, *shards, store->offloads(), log);
  if (shards->stage)
    runner_ = std::make_unique<pipeline::Runner>(*shards->stage, *shards->model, config.pipeline,
                                                 mesh, engine::group_options(config), where);
  schedule_ = std::make_unique<engine::LRScheduler>(config, options.schedule,
                                                    shards->client_optimizer.get());
  if (config.precision.fp16 || precision::autocast_type(config.precision, where) == at::kHalf)
    scaler_.emplace(config.precision.loss_scale);
  if (shards->fp8) shards->fp8->set_loss_factor(loss_factor());
  if (config.adascale.enabled)
    adascale_.emplace(config.adascale, config.batch.global / config.batch.micro,
                      config.gradient_clipping);
  // The saver logs only that a save has failed, which must be seen even without a log.
  saver = std::make_unique<checkpoints::CheckpointWriter>(
      config, mesh.world(), options.log || mesh.world().rank() != 0 ? log : log_to_stderr);
  shards->gatherer->before_edits([this] { saver->stage_snapshot(); });
  monitors_ = std::make_unique<monitors::Monitors>(config, mesh.world(), *shards->model, log);
}

Engine::State::~State() {
  if (std::uncaught_exceptions() > exceptions_at_start_ && !forward_fault.empty())
    mesh.world().abort(
        fmt::format("rank {} failed in forward: {}", mesh.world().rank(), forward_fault));
  finish_alone();
  saver.reset();
  monitors_.reset();
  verifier_.reset();
  runner_.reset();
  shards.reset();
  store.reset();
  trim_cache(0);
}

void Engine::State::backward(const at::Tensor& loss, const BackwardOptions& options) {
  refuse_pipeline("backward");
  if (verifier_ && !window_.is_empty())
    fail(
        "backward follows verify within one update; use verify for all its micro-batches, or for "
        "none");
  add_gradient(loss, options);
  if (budget && verifier_) budget->disregard_update();
  verifier_.reset();
}

void Engine::State::verify(const std::function<at::Tensor()>& loss_of,
                           const std::function<at::Tensor()>& forward,
                           const BackwardOptions& options) {
  refuse_pipeline("verify");
  check_not_failed();
  check_pass(options);
  start_verifying();
  at::Tensor loss;
  attempt(Phase::verify, [&] {
    verifier_->run_plain(loss_of, static_cast<double>(options.count.value_or(1)), loss_factor());
    loss = forward();
  });
  add_gradient(loss, options);
  attempt(Phase::verify, [&] {
    verifier_->check_forward(loss);  // only now, since a replay may have touched the buffers
    shards->grad_guard->arm();
  });
}

void Engine::State::start_verifying() {
  if (verifier_) return;
  if (counters_.step > 0 || !window_.is_empty()) {
    fail(
        "verify needs the optimizer's history, so it covers only the first updates; call it from "
        "the first micro-batch on");
  }
  attempt(Phase::verify, [&] {
    verifier_ = std::make_unique<engine::Verifier>(*shards, config, client_optimizer_);
  });
}

void Engine::State::refuse_pipeline(std::string_view call) const {
  if (runner_) fail("{} does not apply to a Pipeline; use train_batch or verify_batch", call);
}

void Engine::State::check_pass(const BackwardOptions& options) const {
  window_.check(options.count);
  if (adascale_ && window_.has_open_micro_batch())
    fail("AdaScale needs each micro-batch's gradient from one backward; add up the losses first");
}

void Engine::State::add_gradient(const at::Tensor& given, const BackwardOptions& options) {
  check_not_failed();
  check_pass(options);
  // A rank without samples may still have to take part in the others' gathers and statistics.
  const bool keeps_step = (shards->gatherer->is_collective() || shards->batch_norm) &&
                          given.defined() && given.requires_grad();
  const at::Tensor loss = options.count == 0 && !keeps_step ? at::Tensor() : given;
  if (options.count != 0 && (!loss.defined() || loss.numel() != 1 || !loss.requires_grad())) {
    fail("backward needs a loss of one element that was computed with gradients enabled");
  }
  run_backward(loss, options, window_.micro_batches() + 1 == config.batch.accumulation);
}

void Engine::State::run_backward(const at::Tensor& loss, const BackwardOptions& options,
                                 bool last_pass) {
  attempt(Phase::backward, [&] {
    const at::NoGradGuard no_grad;
    shards->unfreeze();
    const PrecisionConfig& types = config.precision;
    const bool through_fp16 =
        types.fp16 || types.communication == DataType::fp16 || types.accumulation == DataType::fp16;
    if (window_.is_empty()) window_.start(loss_factor(), through_fp16, options.count, mesh);
    const auto factors = window_.add_loss(loss, options.count);
    {
      const zero::GatherGuard gathering(*shards->gatherer, false);
      // A GPU's backward has a thread of its own, which the program's MPI may not allow.
      const torch_ext::BackwardThreadGuard thread(mesh.world().supports_async());
      // A custom function's backward may use an argument that its forward has not cast.
      const precision::MixedTypeGuard mixed(shards->batch_norm);
      shards->gradients->add(loss, factors, options.retain_graph, last_pass,
                             options.count.value_or(1));
      gathering.finish();
    }
    shards->gatherer->end_cycle();
    store->settle();
    shards->grad_guard->arm();
  });
  reporter.log_lines(store->log().take_lines());
}

StepResult Engine::State::step(std::optional<bool> boundary) {
  refuse_pipeline("step");
  check_not_failed();
  window_.end_micro_batch();
  shards->grad_guard->disarm();
  return boundary.value_or(window_.micro_batches() >= config.batch.accumulation) ? flush()
                                                                                 : StepResult();
}

StepResult Engine::State::flush() {
  check_not_failed();
  if (shards->gatherer->has_open_scope())
    fail("the weights cannot be updated inside with_whole_weights; leave it first");
  if (window_.has_open_micro_batch()) window_.end_micro_batch();
  if (window_.micro_batches() == 0) {
    if (pending_) attempt(Phase::update, [&] { catch_up(); });
    return {};
  }
  std::shared_ptr<engine::PendingStep> outcome;
  attempt(Phase::update, [&] {
    outcome = update();
    if (!budget) return;
    // The program's own optimizer makes its state at the first update that is applied.
    if (verifier_ || (client_optimizer_ && counters_.applied == 0 && outcome->update().skipped))
      budget->disregard_update();
    budget->end_update(counters_.step);
  });
  if (pending_ && !pending_->gated) book_pending();
  monitors_->end_update(counters_.step);
  return StepResult(outcome);
}

at::Tensor Engine::State::gradient(const at::Tensor& param) {
  refuse_pipeline("gradient");
  check_not_failed();
  const zero::FlatParams& flat = *shards->params;
  const zero::Param& record = flat.params()[flat.index_of(param)];
  if (window_.is_empty())
    fail("there is no gradient now; ask for it between backward and the update");
  if (flat.buckets()[record.bucket].frozen) return {};
  at::Tensor mean;
  attempt(Phase::update, [&] {
    shards->gradients->finish();
    const at::Tensor full =
        flat.assemble(record.bucket, shards->gradients->buckets().owned(record.bucket),
                      "the gradient of " + record.name());
    mean = record.view_of(full)
               .to(precision::master_type(param.scalar_type()))
               .div(window_.divisor_so_far(mesh.data()));
    if (window_.has_open_micro_batch()) shards->grad_guard->arm();
  });
  return mean;
}

/// As in DeepSpeed, the scale applies to the mean over the micro-batches.
double Engine::State::loss_factor() const {
  return scaler_ ? scaler_->scale() / static_cast<double>(config.batch.accumulation) : 1;
}

/// After a failure half-way, the gradients or the weights are neither old nor new. The other ranks
/// hear of it at once, in every group of the mesh and every one that was split from those.
void Engine::State::attempt(Phase phase, const std::function<void()>& work) {
  const kernels::CpuOptionsGuard cpu_guard(cpu_options);
  shards->grad_guard->disarm();
  reporter.begin(phase);
  failure_ = "it was re-entered, or interrupted";
  try {
    work();
  } catch (const std::exception& fault) {
    const std::string& reason = failure_.emplace(comm::message_of(fault));
    if (dynamic_cast<const comm::GroupError*>(&fault) != nullptr) {
      mesh.world().abort(reason);
    } else if (dynamic_cast<const comm::AllRanksError*>(&fault) == nullptr) {
      mesh.world().abort(fmt::format("rank {} failed in {}: {}", mesh.world().rank(),
                                     engine::kPhaseNames[static_cast<size_t>(phase)], reason));
    }
    throw;
  }
  failure_.reset();
  reporter.end(phase);
}

void Engine::State::attempt_safely(Phase phase, const std::function<void()>& work) {
  try {
    attempt(phase, work);
  } catch (const comm::AllRanksError&) {
    failure_.reset();
    reporter.end(phase);
    throw;
  }
}

void Engine::State::settle_loaded_rates() {
  if (!shards->client_optimizer || !shards->client_optimizer->undo_repeated_decay()) return;
  reporter.log_lines(
      {fmt::format("note: a scheduler has repeated the decay that the loaded rates already had; it "
                   "counts once, so the rate is {}",
                   shards->client_optimizer->rate())});
}

void Engine::State::check_not_failed() const {
  if (failure_) fail("this engine cannot go on after an earlier failure: {}", *failure_);
}

void Engine::State::trim_cache(int64_t idle_updates) const {
  if (config.cpu.caching_allocator) torch_ext::tensor_arena().trim(idle_updates);
}

}  // namespace deepshard
