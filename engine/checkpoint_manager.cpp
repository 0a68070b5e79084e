#include <deepshard/checkpoints/loader.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/checkpoint_manager.h>

#include <random>

namespace deepshard::engine {
namespace {

std::string name_a_run(const Group& world) {
  std::random_device random;
  return comm::gather_text(world, fmt::format("{:08x}{:08x}", random(), random()),
                           "save: the run's name")
      .front();
}

std::vector<std::string> describe_changes(const std::vector<std::string>& saved,
                                          const std::vector<std::string>& present) {
  if (saved.empty()) return {};  // an imported checkpoint
  const auto by_key = [](const std::vector<std::string>& lines) {
    std::map<std::string, std::string> values;
    for (const std::string& line : lines)
      values[line.substr(0, line.find(' '))] = line.substr(line.find('=') + 2);
    return values;
  };
  auto before = by_key(saved);
  auto now = by_key(present);
  before.try_emplace("scheduler.type", "absent");
  now.try_emplace("scheduler.type", "absent");
  std::vector<std::string> notes;
  for (const auto& [key, value] : now) {
    constexpr std::array kMonitors{"tensorboard.", "csv_monitor.", "comms_logger.",
                                   "flops_profiler.", "deepshard.timeline."};
    const auto is_of = [&name = key](const char* block) { return name.starts_with(block); };
    if (before.contains(key) && before[key] != value && std::ranges::none_of(kMonitors, is_of))
      notes.push_back(fmt::format("note: {} was {} in the checkpoint, and is {} from here on", key,
                                  before[key], value));
  }
  return notes;
}

}  // namespace

CheckpointManager::CheckpointManager(const Environment& environment, ShardedModel& model,
                                     OptimizerStepper& stepper, const GradAccumulator& accumulator,
                                     const Features& features, FailureGuard& guard, Log log)
    : environment_(environment),
      model_(model),
      stepper_(stepper),
      accumulator_(accumulator),
      features_(features),
      guard_(guard),
      writer_(environment.config, environment.mesh.world(), std::move(log)) {
  model.gatherer().before_edits([this] { before_mutation(); });
}

void CheckpointManager::save(const std::filesystem::path& folder, const SaveOptions& options) {
  const Group& world = environment_.mesh.world();
  quiesce(Phase::save);
  stepper_.settle_loaded_lr();
  guard_.run_recoverable(Phase::save, [&] {
    const at::NoGradGuard no_grad;
    comm::fail_together(world, [&] { writer_.wait(); }, "the previous checkpoint");
    if (stepper_.counters().run.empty()) stepper_.counters().run = name_a_run(world);
    checkpoints::StateDict state{stepper_.counters()};
    features_.call(&Feature::save_state, state);
    checkpoints::Manifest manifest;
    manifest.counters = state.counters;
    manifest.settings = environment_.settings;
    manifest.temporary = options.temporary;
    manifest.best = options.best;
    manifest.base = comm::gather_text(world, options.base, "save: the base").front();
    manifest.metadata = options.metadata;
    writer_.start(training_state(), state, std::move(manifest), folder, options);
  });
}

Loaded CheckpointManager::load(const std::filesystem::path& path, const LoadOptions& options) {
  quiesce(Phase::load);
  const at::NoGradGuard no_grad;
  std::unique_ptr<checkpoints::Loader> loader;
  guard_.run_recoverable(Phase::load, [&] {
    comm::fail_together(
        environment_.mesh.world(), [&] { writer_.wait(); }, "the previous checkpoint");
    writer_.keep_all();
    loader = std::make_unique<checkpoints::Loader>(path, training_state(), options);
  });
  Loaded loaded{};
  guard_.run(Phase::load, [&] {
    if (!options.weights_only && options.optimizer_state && stepper_.optimizer().can_unfreeze())
      stepper_.unfreeze(loader->trained_params());
    loaded = loader->apply([&](const checkpoints::LoadedState& state) {
      features_.call(&Feature::load_state, state);
    });
    model_.accept_loaded();
    if (options.weights_only) return;
    resume(loader->manifest(), options.fork);
    writer_.go_back_to(loaded.save);
  });
  return loaded;
}

checkpoints::TrainingState CheckpointManager::training_state() const {
  return {environment_.config, model_.view(), model_.params(), stepper_.optimizer(),
          [this](const std::string& name) { return model_.built().tied_group_of(name); }};
}

/// Finishes all work in progress, and copies the application's edits of the parameters into the
/// shards.
void CheckpointManager::quiesce(Phase phase) {
  guard_.check_not_failed();
  const std::string_view name = phase_name(phase);
  if (!accumulator_.is_empty() &&
      !(phase == Phase::save && environment_.binding.saves_while_accumulating))
    fail(
        "{} was called while gradients wait for an optimizer step; call it after a step, or flush "
        "first",
        name);
  if (model_.gatherer().has_open_scope())
    fail("{} was called inside with_whole_weights; leave it first", name);
  guard_.run(phase, [&] {
    const std::string label = fmt::format("{} after step {}", name, stepper_.counters().step);
    stepper_.compare_calls(label);
    stepper_.commit_pending();
    model_.gatherer().end_cycle();
    device::synchronize(model_.device());
    environment_.mesh.check();
    const int64_t edited = model_.changes().inspect(model_.view()) ? 1 : 0;
    const auto all = comm::gather_numbers(environment_.mesh.world(), std::array{edited}, label);
    if (std::ranges::max(all) == 0) return;
    before_mutation();
    model_.changes().accept();
    model_.changes().forget();
  });
}

void CheckpointManager::resume(const checkpoints::Manifest& manifest, bool fork) {
  const checkpoints::Counters& saved = manifest.counters;
  checkpoints::Counters& counters = stepper_.counters();
  counters = {.run = fork ? counters.run : saved.run,
              .step = saved.step,
              .applied = saved.applied,
              .samples = saved.samples,
              .lead = saved.lead};
  environment_.log_lines(describe_changes(manifest.settings, environment_.settings));
}

}  // namespace deepshard::engine
