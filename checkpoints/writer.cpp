#include <c10/util/ScopeExit.h>
#include <deepshard/checkpoints/writer.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/streams.h>

#include <cmath>

namespace deepshard::checkpoints {

CheckpointWriter::CheckpointWriter(const Config& config, Group world, Log log)
    : config_(config), world_(std::move(world)), log_(std::move(log)) {}

CheckpointWriter::~CheckpointWriter() {
  try {
    worker_.wait_until_idle();
    warn_of_failure();
    if (std::uncaught_exceptions() == 0) start_pruning();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the log itself has failed
  }
}

void CheckpointWriter::start(const TrainingState& state, const StateDict& features,
                             Manifest manifest, const Path& folder, const SaveOptions& options) {
  // The application may change its working directory while the checkpoint is written.
  Path place;
  comm::fail_together(
      world_,
      [&] {
        if (folder.empty()) fail("the folder for a checkpoint has no name");
        if (options.keep < 0) fail("SaveOptions::keep is {}, but must be 0 or more", options.keep);
        place = std::filesystem::weakly_canonical(std::filesystem::absolute(folder));
        if (world_.rank() != 0) return;
        if (!options.overwrite || list(folder).empty())
          require_same_run(folder, manifest.counters.run);
        storage::make_folder(folder);
      },
      "save: the folder");
  auto snapshot = std::make_shared<Snapshot>(config_.save_buffer_bytes);
  capture(state, features, options.state, *snapshot, manifest);
  device::synchronize(state.params.device());
  // The writers' group is independent, so that a checkpoint in progress still completes after
  // training has failed.
  if (!writers_)
    writers_ = world_.split(0, {config_.transport, config_.timeout_seconds, /*independent=*/true});

  const std::string run = manifest.counters.run;
  const auto task = std::make_shared<std::packaged_task<Path()>>(
      [this, snapshot, place, full = std::move(manifest), where = state.params.device()] {
        const auto closing = c10::make_scope_exit([&] { snapshot->close(); });
        device::make_current(where);
        return write(*snapshot, full, place);
      });
  result_ = task->get_future();
  warned_ = false;
  steps_since_done_ = 0;
  // A run that keeps all its checkpoints is not pruned, as reading their manifests would take ever
  // longer.
  if (options.keep > 0 || options.overwrite || options.temporary || options.best)
    prunings_[place] = [result = result_, place, run, abandoned = abandoned_, keep = options.keep,
                        others = options.overwrite] {
      try {
        result.get();
        prune(place, run, keep, others, abandoned);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): old checkpoints stay
      }
    };
  if (!world_.supports_async()) return (*task)();
  snapshot_ = snapshot;
  worker_.post([task] { (*task)(); });
  snapshot->stage_snapshot(Snapshot::Mutator::application);
}

Path CheckpointWriter::write(Snapshot& snapshot, Manifest manifest, const Path& folder) const {
  const Group& writers = writers_.value();  // NOLINT(bugprone-unchecked-optional-access)
  const bool leads = writers.rank() == 0;
  const auto file_of = [](int64_t rank) { return fmt::format("rank-{}.safetensors", rank); };
  Path unfinished;
  Path checkpoint_dir;
  try {
    comm::fail_together(
        writers,
        [&] {
          if (leads) unfinished = begin(folder, manifest.counters.step);
        },
        "save: starting");
    unfinished =
        folder / comm::gather_text(writers, unfinished.filename(), "save: its name").front();
    storage::WriteResult written;
    comm::fail_together(
        writers,
        [&] {
          if (!std::filesystem::exists(unfinished))
            fail("{} is not there; all ranks must share the folder", unfinished.string());
          written = snapshot.write(unfinished / file_of(writers.rank()));
        },
        "save: writing");
    const auto all = comm::gather_numbers(
        writers, std::array<int64_t, 2>{written.bytes, written.checksum}, "save: the checksums");
    for (int64_t rank = 0; rank < writers.size(); ++rank)
      manifest.files.push_back(
          {file_of(rank), all[2 * rank], static_cast<uint32_t>(all[2 * rank + 1])});
    comm::fail_together(
        writers,
        [&] {
          checkpoint_dir =
              leads ? commit(unfinished, manifest) : Path(unfinished).replace_extension();
        },
        "save: publishing");
  } catch (const comm::AllRanksError& fault) {
    if (leads && !unfinished.empty()) discard(unfinished);
    fail<comm::AllRanksError>("step {} was not saved, and earlier checkpoints are untouched: {}",
                              manifest.counters.step, fault.what());
  }
  return checkpoint_dir;
}

void CheckpointWriter::stage_snapshot() {
  if (const auto snapshot = std::exchange(snapshot_, nullptr))
    snapshot->stage_snapshot(Snapshot::Mutator::engine);
}

void CheckpointWriter::on_loss(double loss) {
  constexpr int kStepsBeforeWarning = 3;  // an application that polls gets the error instead
  diverged_ = !std::isfinite(loss);
  if (!is_busy()) ++steps_since_done_;
  if (steps_since_done_ == kStepsBeforeWarning) warn_of_failure();
  start_pruning();
}

void CheckpointWriter::go_back_to(const Path& checkpoint_dir) {
  if (world_.rank() != 0) return;
  const Path place = std::filesystem::canonical(checkpoint_dir);
  if (!has_serial(place)) return;
  const std::vector<Path> all = list(place.parent_path());
  abandoned_.insert(std::ranges::find(all, place), all.end());
  abandoned_.erase(place);
}

bool CheckpointWriter::is_busy() const {
  return result_.valid() && result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

Path CheckpointWriter::wait() {
  snapshot_.reset();
  if (!result_.valid()) return {};
  wait_interruptibly(
      [this](auto time) { return result_.wait_for(time) == std::future_status::ready; });
  return std::exchange(result_, {}).get();
}

void CheckpointWriter::warn_of_failure() {
  if (!result_.valid() || is_busy() || std::exchange(warned_, true)) return;
  try {
    result_.get();
  } catch (const std::exception& fault) {
    log_(fmt::format("warning: {}", fault.what()));
  }
}

void CheckpointWriter::start_pruning() {
  if (diverged_) return;
  for (auto& [folder, pruning] : std::exchange(prunings_, {})) {
    if (world_.rank() == 0) worker_.post(std::move(pruning));
  }
}

}  // namespace deepshard::checkpoints
