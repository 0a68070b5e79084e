#include <deepshard/activation/scopes.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/ambient_state.h>
#include <deepshard/device/cpu/allocator.h>
#include <deepshard/engine/engine.h>
#include <deepshard/engine/reporter.h>
#include <deepshard/engine/window.h>
#include <deepshard/parallel/random.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/optimizer.h>

#include <cmath>

namespace deepshard {
namespace {

using engine::Phase;

// Cached memory goes back to the system after this many updates without use.
constexpr int64_t kIdleUpdates = 4;

struct Prepared {
  std::shared_ptr<torch::nn::Module> model;
  zero::Inventory inventory;
  std::vector<zero::WeightSettings> settings;
};

device::Tuning tuning_of(const Config& config) {
  return {config.cpu.caching_allocator, config.cpu.matrix_library};
}

GroupOptions group_options(const Config& config) {
  return {config.transport, config.timeout_seconds};
}

Prepared prepare(const Engine::Factory& factory, const Config& config, const Mesh& mesh) {
  Prepared prepared;
  parallel::align_generators(mesh.tensor(),
                             at::kCPU);  // so that all cut their shards from one model
  comm::fail_together(mesh.world(), [&] {
    const device::TuningScope tuning(tuning_of(config));
    prepared.model = factory(mesh);
    if (!prepared.model) fail("the model is null");
    prepared.inventory = zero::take_inventory(*prepared.model, config.precision, mesh.tensor());
    prepared.settings = zero::assign_groups(prepared.inventory, config);
  });
  comm::require_same(mesh.world(), prepared.inventory.describe(), "the model");
  parallel::align_generators(mesh.tensor(), prepared.inventory.trained.front().tensor.device());
  return prepared;
}

std::shared_ptr<activation::Store> make_store(const Config& config, const Mesh& mesh,
                                              at::Device where) {
  // Gathers run ahead in the background, so they cannot share a group with the layers' own sums.
  const Group sharers =
      config.activations.partition ? mesh.tensor().split(0, group_options(config)) : Group();
  std::shared_ptr<activation::Store> store;
  comm::fail_together(mesh.world(), [&] {
    store = std::make_shared<activation::Store>(config.activations, where, sharers);
  });
  return store;
}

/// The model's state, laid out as the config says.
struct Shards {
  Shards(Prepared prepared, const Config& config, const Mesh& mesh)
      : model(std::move(prepared.model)),
        weights(std::move(prepared.inventory), config.zero, mesh),
        gradients(weights, config, mesh.data()),
        optimizer(weights, std::move(prepared.settings), config, mesh),
        placement{weights.tensors().front().device(),
                  precision::input_type(config.precision, *model)} {}

  std::shared_ptr<torch::nn::Module> model;
  zero::FlatWeights weights;
  zero::Gradients gradients;
  zero::Optimizer optimizer;
  engine::Placement placement;
};

}  // namespace

class Engine::State {
 public:
  State(const Factory& factory, const ConfigSource& source, const Options& options,
        const Group& world, const engine::Log& log)
      : config(engine::agree_on_config(source, options, world, log)),
        mesh(world, {.tensor = std::max(1, static_cast<int>(config.tensor_parallel))},
             group_options(config)),
        reporter(config, log),
        threads_(config.cpu, mesh.world()) {
    if (config.transport == TransportType::shared_memory && mesh.world().transport() == "mpi") {
      log("warning: deepshard.transport: the ranks cannot share memory, so MPI is used");
    }
    Prepared prepared = prepare(factory, config, mesh);
    if (mesh.tensor().size() > 1 &&
        std::ranges::none_of(prepared.inventory.trained, &zero::NamedTensor::split) &&
        std::ranges::none_of(prepared.inventory.frozen, &zero::NamedTensor::split)) {
      log("warning: tensor_parallel.autotp_size: the model has no tensor-parallel layer, so the "
          "ranks of each group repeat the same work");
    }
    const device::TuningScope tuning(tuning_of(config));
    shards = std::make_unique<Shards>(std::move(prepared), config, mesh);
    for (const std::string& name : shards->weights.left_behind()) {
      log(fmt::format(
          "warning: another tensor, such as a view, shared the memory of weight {}, and no longer "
          "follows it; take views in forward, or after creating the engine",
          name));
    }
    store = make_store(config, mesh, shards->placement.device);
    reporter.relay(store->take_lines());
  }

  ~State() {
    shards.reset();
    store.reset();
    trim_cache(0);
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void backward(const at::Tensor& given, const BackwardOptions& options) {
    require_sound();
    window_.check(options.count);
    const at::Tensor loss = options.count == 0 ? at::Tensor() : given;
    if (options.count != 0 && (!loss.defined() || loss.numel() != 1 || !loss.requires_grad())) {
      fail("backward needs a loss of one element that was computed with gradients enabled");
    }
    attempt(Phase::backward, [&] {
      const PrecisionConfig& types = config.precision;
      const double scale = window_.add_loss(
          loss, options.count,
          types.communication == DataType::fp16 || types.accumulation == DataType::fp16,
          mesh.world());
      const bool last = window_.micro_batches() + 1 == config.batch.accumulation;
      const at::NoGradGuard no_grad;
      shards->gradients.add(loss, scale, options.retain_graph, last);
      store->settle();
    });
    reporter.relay(store->take_lines());
  }

  std::optional<Update> step() {
    require_sound();
    window_.end_micro_batch();
    return window_.micro_batches() < config.batch.accumulation ? std::nullopt : flush();
  }

  std::optional<Update> flush() {
    require_sound();
    if (window_.has_open_micro_batch()) window_.end_micro_batch();
    if (window_.micro_batches() == 0) return std::nullopt;
    Update result{};
    attempt(Phase::update, [&] { result = update(); });
    reporter.report(result);
    return result;
  }

  const Config config;
  const Mesh mesh;
  engine::Reporter reporter;
  std::unique_ptr<Shards> shards;
  std::shared_ptr<activation::Store> store;

 private:
  Update update() {
    shards->weights.reconcile(*shards->model);
    const engine::Totals totals = window_.close(shards->gradients, shards->weights, mesh);
    if (totals.edited) shards->weights.require_same_edits(mesh);
    const bool checked = !config.precision.bf16 || config.precision.check_grad_overflow;
    const bool skipped = totals.divisor == 0 || (checked && !std::isfinite(totals.grad_norm));
    const config::Rates rates = config::rates_at(config.optimizer, config.scheduler, applied_ + 1);
    if (!skipped) {
      const double limit = config.gradient_clipping;
      const double clip = limit > 0 ? std::min(1.0, limit / (totals.grad_norm + 1e-6)) : 1;
      shards->optimizer.update(shards->gradients, totals.used, clip / totals.divisor, rates);
      ++applied_;
    }
    shards->weights.forget_edits();
    shards->gradients.clear();
    device::forget_casts();
    trim_cache(kIdleUpdates);
    return {++steps_, totals.loss, rates.lr, totals.grad_norm, skipped};
  }

  /// After a failure half-way, the gradients or the weights are neither old nor new.
  void attempt(Phase phase, const std::function<void()>& work) {
    const device::TuningScope tuning(tuning_of(config));
    reporter.begin(phase);
    failure_ = "it was re-entered, or interrupted";
    try {
      work();
    } catch (const std::exception& fault) {
      failure_ = comm::message_of(fault);
      throw;
    }
    failure_.reset();
    reporter.end(phase);
  }

  void require_sound() const {
    if (failure_) fail("this engine cannot go on after an earlier failure: {}", *failure_);
  }

  void trim_cache(int64_t idle_updates) const {
    if (config.cpu.caching_allocator) device::cpu::tensor_arena().trim(idle_updates);
  }

  engine::ThreadCount threads_;
  engine::Window window_;
  int64_t steps_ = 0;
  int64_t applied_ = 0;
  std::optional<std::string> failure_;
};

Engine::Engine(const Options& options, const Factory& factory, const ConfigSource& config) {
  const Group world = options.world ? *options.world : Group::world();
  state_ =
      std::make_unique<State>(factory, config, options, world, engine::log_for(options, world));
}

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const ConfigSource& config,
               const Options& options)
    : Engine([&](const Mesh&) { return std::move(model); }, config, options) {}

Engine::~Engine() = default;
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  state_->backward(loss, options);
}

std::optional<Update> Engine::step() { return state_->step(); }

std::optional<Update> Engine::flush() { return state_->flush(); }

const Config& Engine::config() const { return state_->config; }

const Mesh& Engine::mesh() const { return state_->mesh; }

const std::shared_ptr<torch::nn::Module>& Engine::model() const { return state_->shards->model; }

MemoryReport Engine::memory_report() const {
  const Shards& shards = *state_->shards;
  int64_t weights = 0;
  for (const zero::Bucket& bucket : shards.weights.buckets())
    weights += static_cast<int64_t>(bucket.weights.nbytes());
  MemoryReport report = state_->store->memory_report();
  report(MemoryKind::weights) = {weights, weights};
  report(MemoryKind::gradients) = {shards.gradients.held_bytes(), shards.gradients.peak_bytes()};
  report(MemoryKind::optimizer) = {shards.optimizer.state_bytes(), shards.optimizer.state_bytes()};
  return report;
}

struct Engine::ForwardScope::Parts {
  explicit Parts(const State& state)
      : tuning(tuning_of(state.config)), regions(state.store, state.shards->model) {}

  device::TuningScope tuning;
  device::FreshCasts casts;
  activation::StoreScope regions;
};

Engine::ForwardScope::ForwardScope(const Engine& engine)
    : state(*engine.state_),
      placement(state.shards->placement),
      parts(std::make_unique<Parts>(state)) {
  state.reporter.relay(state.store->take_lines());
  state.reporter.begin(Phase::forward);
}

Engine::ForwardScope::~ForwardScope() {
  state.reporter.end(Phase::forward);
  state.reporter.count_regions(parts->regions.regions());
}

}  // namespace deepshard
