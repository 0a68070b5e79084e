#include <deepshard/common/fail.h>
#include <deepshard/engine/features/undivided_model.h>
#include <deepshard/engine/impl.h>
#include <deepshard/model_view/module_view.h>
#include <deepshard/precision/casts.h>

namespace deepshard {
namespace {

Engine::ViewFactory as_view_factory(Engine::Factory factory) {
  return [make = std::move(factory)](const Mesh& mesh) -> std::shared_ptr<const ModelView> {
    std::shared_ptr<torch::nn::Module> module = make(mesh);
    return module ? std::make_shared<ModuleView>(std::move(module)) : nullptr;
  };
}

}  // namespace

void log_to_stderr(const std::string& line) {
  std::fputs(fmt::format("deepshard: {}\n", line).c_str(), stderr);
}

Engine::Engine(const ConfigSource& config, const ViewFactory& factory, const Options& options,
               engine::BindingOptions binding) {
  auto environment = std::make_unique<const engine::Environment>(
      config, options, std::move(binding), options.world ? *options.world : Group::world());
  const kernels::CpuOptionsGuard cpu_options(environment->cpu_options);
  impl_ = std::make_unique<Impl>(std::move(environment), factory, options);
}

Engine Engine::from_view(const ViewFactory& factory, const ConfigSource& config,
                         const Options& options) {
  return {config, factory, options, {}};
}

Engine::Engine(const Options& options, const Factory& factory, const ConfigSource& config)
    : Engine(config, as_view_factory(factory), options, {}) {}

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const ConfigSource& config,
               const Options& options)
    : Engine([&](const Mesh&) { return std::move(model); }, config, options) {}

Engine::~Engine() = default;
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  impl_->refuse_pipeline("backward");
  if (impl_->verify->is_active() && !impl_->accumulator.is_empty())
    fail(
        "backward follows verify within one step; use verify for all its micro-batches, or for "
        "none");
  impl_->add_gradient(loss, options);
  impl_->verify->stop(true);
}

void Engine::verify_call(const std::function<at::Tensor()>& loss_of,
                         const BackwardOptions& options) {
  impl_->refuse_pipeline("verify");
  passes().check_backward(options);
  engine::Verifier& verifier = impl_->verify->start(impl_->accumulator);
  at::Tensor loss;
  impl_->guard.run(engine::Phase::verify, [&] {
    verifier.run_plain(loss_of, static_cast<double>(options.count.value_or(1)),
                       passes().loss_factor(options));
    loss = forward(loss_of);
  });
  impl_->add_gradient(loss, options);
  impl_->guard.run(engine::Phase::verify, [&] {
    verifier.check_forward(loss);  // only now, since a recomputation may have touched the buffers
    impl_->model.grad_guard().arm();
  });
}

void Engine::verify_undivided(const std::shared_ptr<torch::nn::Module>& undivided,
                              const std::function<at::Tensor(torch::nn::Module&)>& loss_of) {
  impl_->refuse_pipeline("verify_undivided with a function");
  impl_->guard.check_not_failed();
  if (!undivided || !model()) fail("verify_undivided needs two C++ modules, but one is null");
  impl_->guard.run(engine::Phase::verify, [&] {
    engine::UndividedModel whole(impl_->model, *impl_->environment, {{"", undivided}});
    whole.compare([&] { return loss_of(*undivided); },
                  [&] {
                    at::Tensor loss;
                    whole.run_split([&] { loss = loss_of(*model()); });
                    whole.add_split_gradients(loss, {});
                    return loss;
                  });
  });
}

void Engine::verify_undivided(const std::shared_ptr<Pipeline>& undivided,
                              const MicroBatch& micro_batch) {
  if (!undivided) fail("verify_undivided needs a pipeline, but got null");
  impl_->pipeline().verify_undivided(*undivided, micro_batch);
}

bool Engine::has_balancing_loss() const { return impl_->balance->balances(); }

void Engine::measure_call(const std::function<void()>& pass, const BackwardOptions& options) {
  impl_->refuse_pipeline("measure_expert_load");
  impl_->guard.check_not_failed();
  impl_->balance->measure(options, pass);
}

StepResult Engine::step() {
  return step(impl_->accumulator.micro_batches() + 1 >= config().batch.accumulation);
}

StepResult Engine::step(bool boundary) {
  impl_->refuse_pipeline("step");
  impl_->guard.check_not_failed();
  passes().end_micro_batch();
  return boundary ? flush() : StepResult();
}

StepResult Engine::flush() {
  impl_->guard.check_not_failed();
  if (impl_->model.gatherer().has_open_scope())
    fail("the parameters cannot be updated inside with_whole_weights; leave it first");
  if (impl_->accumulator.has_open_micro_batch()) passes().end_micro_batch();
  if (impl_->accumulator.micro_batches() > 0) return impl_->optimizer_step();
  if (impl_->stepper.has_pending())
    impl_->guard.run(engine::Phase::update, [&] { impl_->stepper.commit_pending(); });
  return {};
}

StepResult Engine::train_batch(const std::vector<MicroBatch>& micro_batches) {
  return pipeline_step(micro_batches, false);
}

StepResult Engine::verify_batch(const std::vector<MicroBatch>& micro_batches) {
  return pipeline_step(micro_batches, true);
}

StepResult Engine::pipeline_step(const std::vector<MicroBatch>& micro_batches, bool verified) {
  impl_->pipeline().accumulate(micro_batches, verified);
  StepResult result = flush();
  impl_->pipeline().log_times(impl_->stepper.counters().step);
  return result;
}

double Engine::eval_batch(const std::vector<MicroBatch>& micro_batches) {
  return impl_->pipeline().eval_batch(micro_batches);
}

std::vector<std::vector<at::Tensor>> Engine::predict_batch(
    const std::vector<MicroBatch>& micro_batches) {
  return impl_->pipeline().predict_batch(micro_batches);
}

PipelineReport Engine::pipeline_report() { return impl_->pipeline().report(); }

at::Tensor Engine::gradient(const at::Tensor& param) {
  impl_->refuse_pipeline("gradient");
  impl_->guard.check_not_failed();
  engine::ShardedModel& sharded = impl_->model;
  const zero::Param& record = sharded.params().params()[sharded.params().index_of(param)];
  if (impl_->accumulator.is_empty())
    fail("there is no gradient now; ask for it between backward and the optimizer step");
  if (sharded.params().buckets()[record.bucket].frozen) return {};
  at::Tensor mean;
  impl_->guard.run(engine::Phase::update, [&] {
    sharded.gradients().finish();
    const at::Tensor full =
        sharded.params().assemble(record.bucket, sharded.gradients().buckets().owned(record.bucket),
                                  "the gradient of " + record.name());
    mean = record.view_of(full)
               .to(precision::master_type(param.scalar_type()))
               .div(impl_->accumulator.divisor_so_far(mesh().data_and_sequence()));
    if (impl_->accumulator.has_open_micro_batch()) sharded.grad_guard().arm();
  });
  return mean;
}

void Engine::with_whole_weights(const std::function<void()>& work,
                                const std::vector<at::Tensor>& params) {
  impl_->checkpoints->before_mutation();
  impl_->model.gatherer().with_full(impl_->model.buckets_of(params), true, work);
}

void Engine::save(const std::filesystem::path& folder, const SaveOptions& options) {
  impl_->checkpoints->save(folder, options);
}

bool Engine::is_saving() const { return impl_->checkpoints->is_saving(); }

std::filesystem::path Engine::wait_for_save() { return impl_->checkpoints->wait(); }

Loaded Engine::load(const std::filesystem::path& path, const LoadOptions& options) {
  return impl_->checkpoints->load(path, options);
}

torch::optim::Optimizer* Engine::optimizer() const { return impl_->stepper.optimizer().client(); }

const Config& Engine::config() const { return impl_->environment->config; }

const Mesh& Engine::mesh() const { return impl_->environment->mesh; }

const std::shared_ptr<torch::nn::Module>& Engine::model() const { return impl_->module; }

at::Device Engine::device() const { return impl_->model.device(); }

engine::Passes& Engine::passes() const { return *impl_->passes; }

MemoryReport Engine::memory_report() const {
  MemoryReport report = passes().store().memory_report();
  const MemoryReport shards = impl_->model.built().allocators->tracker.report();
  for (const MemoryKind kind :
       {MemoryKind::weights, MemoryKind::gradients, MemoryKind::optimizer}) {
    for (const MemoryTier tier : {MemoryTier::device, MemoryTier::host, MemoryTier::disk})
      report(kind, tier) = shards(kind, tier);
  }
  return report;
}

std::map<std::string, Fp8Scales> Engine::fp8_scales() const {
  return impl_->fp8 != nullptr ? impl_->fp8->report() : std::map<std::string, Fp8Scales>();
}

}  // namespace deepshard
