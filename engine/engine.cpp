#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/engine/state.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/zero/gather/gather_guard.h>

namespace deepshard {

void log_to_stderr(const std::string& line) {
  std::fputs(fmt::format("deepshard: {}\n", line).c_str(), stderr);
}

Engine::Engine(const Options& options, const Factory& factory, const ConfigSource& config)
    : state_(std::make_unique<State>(factory, config, options,
                                     options.world ? *options.world : Group::world())) {}

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const ConfigSource& config,
               const Options& options)
    : Engine([&](const Mesh&) { return std::move(model); }, config, options) {}

Engine::~Engine() = default;
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  state_->backward(loss, options);
}

void Engine::verify_call(const std::function<at::Tensor()>& loss_of,
                         const BackwardOptions& options) {
  state_->verify(loss_of, [&] { return forward(loss_of); }, options);
}

StepResult Engine::step() { return state_->step(std::nullopt); }

StepResult Engine::step(bool boundary) { return state_->step(boundary); }

StepResult Engine::flush() { return state_->flush(); }

std::function<void(const std::function<void()>&)> Engine::forward_scope() {
  return [this](const std::function<void()>& work) { forward(work); };
}

StepResult Engine::train_batch(const std::vector<MicroBatch>& micro_batches) {
  return state_->train_batch(micro_batches, forward_scope(), false);
}

StepResult Engine::verify_batch(const std::vector<MicroBatch>& micro_batches) {
  return state_->train_batch(micro_batches, forward_scope(), true);
}

double Engine::eval_batch(const std::vector<MicroBatch>& micro_batches) {
  return state_->eval_batch(micro_batches, forward_scope());
}

std::vector<std::vector<at::Tensor>> Engine::predict_batch(
    const std::vector<MicroBatch>& micro_batches) {
  return state_->predict_batch(micro_batches, forward_scope());
}

PipelineReport Engine::pipeline_report() { return state_->pipeline_report(); }

at::Tensor Engine::gradient(const at::Tensor& param) { return state_->gradient(param); }

void Engine::with_whole_weights(const std::function<void()>& work,
                                const std::vector<at::Tensor>& params) {
  state_->saver->stage_snapshot();
  state_->shards->gatherer->with_full(state_->shards->buckets_of(params), true, work);
}

void Engine::save(const std::filesystem::path& folder, const SaveOptions& options) {
  state_->save(folder, options);
}

bool Engine::is_saving() const { return state_->saver->is_busy(); }

std::filesystem::path Engine::wait_for_save() { return state_->saver->wait(); }

Loaded Engine::load(const std::filesystem::path& path, const LoadOptions& options) {
  return state_->load(path, options);
}

torch::optim::Optimizer* Engine::optimizer() const {
  const auto& own = state_->shards->client_optimizer;
  return own ? &own->get() : nullptr;
}

const Config& Engine::config() const { return state_->config; }

const Mesh& Engine::mesh() const { return state_->mesh; }

const std::shared_ptr<torch::nn::Module>& Engine::model() const { return state_->shards->model; }

at::Device Engine::device() const { return state_->shards->device; }

MemoryReport Engine::memory_report() const {
  MemoryReport report = state_->store->memory_report();
  const MemoryReport model = state_->shards->allocators->tracker.report();
  for (const MemoryKind kind :
       {MemoryKind::weights, MemoryKind::gradients, MemoryKind::optimizer}) {
    for (const MemoryTier tier : {MemoryTier::device, MemoryTier::host, MemoryTier::disk})
      report(kind, tier) = model(kind, tier);
  }
  return report;
}

std::map<std::string, Fp8Scales> Engine::fp8_scales() const {
  const auto& fp8 = state_->shards->fp8;
  return fp8 ? fp8->report() : std::map<std::string, Fp8Scales>();
}

struct Engine::ForwardScope::Parts {
  Parts(const State& state, at::Device where)
      : cpu_options(state.cpu_options),
        gathering(*state.shards->gatherer, !at::GradMode::is_enabled()),
        types(state.shards->batch_norm),
        autocast(precision::autocast_type(state.config.precision, where), where),
        regions(state.store, state.shards->model,
                state.budget ? &state.budget->planner() : nullptr),
        checks(at::GradMode::is_enabled() ? state.deferred_asserts() : nullptr) {
    if (state.budget && at::GradMode::is_enabled()) state.budget->planner().begin_pass();
    if (state.shards->fp8)
      fp8.emplace(torch_ext::DispatchLevel::linear,
                  state.shards->fp8->substitute(at::GradMode::is_enabled()));
  }

  kernels::CpuOptionsGuard cpu_options;
  zero::GatherGuard gathering;
  torch_ext::NoAutocastCacheGuard casts;
  precision::MixedTypeGuard types;
  precision::AutocastGuard autocast;
  activation::CheckpointScope regions;
  device::DeferredAssertsGuard checks;
  std::optional<torch_ext::DispatchModeGuard> fp8;
  int exceptions_at_start = std::uncaught_exceptions();
};

Engine::ForwardScope::ForwardScope(const Engine& engine)
    : state(*engine.state_), parts(std::make_unique<Parts>(state, engine.device())) {
  state.reporter.log_lines(state.store->log().take_lines());
  state.forward_fault.clear();
  state.reporter.begin(engine::Phase::forward);
}

void Engine::ForwardScope::note(const std::exception& fault) const {
  state.forward_fault = comm::message_of(fault);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only while no other exception is under way
Engine::ForwardScope::~ForwardScope() noexcept(false) {
  state.reporter.end(engine::Phase::forward);
  state.reporter.count_regions(parts->regions.regions());
  if (std::uncaught_exceptions() == parts->exceptions_at_start) parts->gathering.finish();
}

}  // namespace deepshard
