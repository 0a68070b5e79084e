// The engine's part in saving and loading.
#include <deepshard/checkpoints/loader.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/state.h>
#include <deepshard/torch_ext/autocast.h>

#include <random>

namespace deepshard {
namespace {

std::string name_a_run(const Group& world) {
  std::random_device random;
  return comm::gather_text(world, fmt::format("{:08x}{:08x}", random(), random()),
                           "save: the run's name")
      .front();
}

std::vector<std::string> describe_changes(const std::vector<std::string>& saved,
                                          const std::vector<std::string>& present) {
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
      notes.push_back(fmt::format("note: {} was {} in the save, and is {} from here on", key,
                                  before[key], value));
  }
  return notes;
}

}  // namespace

void Engine::State::save(const std::filesystem::path& folder, const SaveOptions& options) {
  quiesce(engine::Phase::save);
  settle_loaded_rates();
  attempt_safely(engine::Phase::save, [&] {
    const at::NoGradGuard no_grad;
    comm::fail_together(mesh.world(), [&] { saver->wait(); }, "the save before");
    if (counters_.run.empty()) counters_.run = name_a_run(mesh.world());
    checkpoints::Manifest manifest;
    manifest.counters = counters_;
    manifest.settings = agreement.settings;
    manifest.temporary = options.temporary;
    manifest.metadata = options.metadata;
    if (scaler_ && scaler_->is_dynamic()) {
      const auto [scale, patience, clean] = scaler_->state();
      manifest.counters.loss_scale = scale;
      manifest.counters.scale_patience = patience;
      manifest.counters.scale_clean_steps = clean;
    }
    if (adascale_) {
      manifest.counters.variance = adascale_->estimates.variance;
      manifest.counters.square = adascale_->estimates.square;
    }
    saver->start(*shards, std::move(manifest), folder, options);
  });
}

Loaded Engine::State::load(const std::filesystem::path& path, const LoadOptions& options) {
  quiesce(engine::Phase::load);
  const at::NoGradGuard no_grad;
  std::unique_ptr<checkpoints::Loader> loader;
  attempt_safely(engine::Phase::load, [&] {
    comm::fail_together(mesh.world(), [&] { saver->wait(); }, "the save before");
    saver->keep_all();
    loader = std::make_unique<checkpoints::Loader>(path, *shards, config, options);
  });
  Loaded loaded{};
  attempt(engine::Phase::load, [&] {
    verifier_.reset();
    loaded = loader->apply();
    shards->edits->forget();
    shards->frozen->forget();
    torch_ext::clear_autocast_cache();
    if (options.weights_only) return;
    const std::string own_run = counters_.run;
    resume(loader->manifest());
    if (options.fork) counters_.run = own_run;
    saver->go_back_to(loaded.save);
  });
  return loaded;
}

/// Afterwards the shards hold all that the program has done to the weights.
void Engine::State::quiesce(engine::Phase phase) {
  check_not_failed();
  const std::string_view name = engine::kPhaseNames[static_cast<size_t>(phase)];
  if (!window_.is_empty())
    fail(
        "{} was called while gradients wait for an update; call it after an update, or flush first",
        name);
  if (shards->gatherer->has_open_scope())
    fail("{} was called inside with_whole_weights; leave it first", name);
  attempt(phase, [&] {
    catch_up();
    shards->gatherer->end_cycle();
    device::synchronize(shards->device);
    mesh.check();
    const int64_t edited = shards->edits->inspect(*shards->model) ? 1 : 0;
    const auto all = comm::gather_numbers(mesh.world(), std::array{edited},
                                          fmt::format("{} after step {}", name, counters_.step));
    if (std::ranges::max(all) == 0) return;
    saver->stage_snapshot();
    shards->edits->accept();
    shards->edits->forget();
  });
}

void Engine::State::resume(const checkpoints::Manifest& manifest) {
  const checkpoints::Counters& saved = manifest.counters;
  counters_ = {.run = saved.run,
               .step = saved.step,
               .applied = saved.applied,
               .samples = saved.samples,
               .lead = saved.lead};
  if (adascale_) adascale_->estimates = {saved.variance, saved.square};
  if (scaler_ && saved.loss_scale > 0)
    scaler_->restore({saved.loss_scale, saved.scale_patience, saved.scale_clean_steps});
  if (shards->fp8) shards->fp8->set_loss_factor(loss_factor());
  reporter.log_lines(describe_changes(manifest.settings, agreement.settings));
  monitors_->resume_after(saved.samples);
}

}  // namespace deepshard
