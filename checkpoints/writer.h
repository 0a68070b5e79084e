#pragma once

#include <deepshard/checkpoints/capture.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/common/log.h>
#include <deepshard/device/worker.h>

#include <future>
#include <set>

namespace deepshard::checkpoints {

/// Writes saves in the background, one at a time, and removes old ones.
class CheckpointWriter {
 public:
  CheckpointWriter(const Config& config, Group world, Log log);
  /// Finishes the save that is being written.
  ~CheckpointWriter();
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  /// Collective. `manifest` has the counters and the settings.
  void start(const TrainingState& state, const StateDict& features, Manifest manifest,
             const Path& folder, const SaveOptions& options);
  /// Call it before any weight or optimizer state changes.
  void stage_snapshot();
  /// Old saves go only after an update has shown that the new one's weights give a finite loss, or
  /// if there is no further update.
  void on_loss(double loss);

  /// Calls off the removal of old saves that is due, since one of them may be wanted.
  void keep_all() {
    prunings_.clear();
    worker_.wait_until_idle();
  }

  /// The saves after that one no longer count among those to keep, since they may be bad.
  void go_back_to(const Path& save);

  bool is_busy() const;
  /// Throws Error, once, if it failed. Empty if there is none that has not been waited for.
  Path wait();

 private:
  Path write(Snapshot& snapshot, Manifest manifest, const Path& folder) const;
  void warn_of_failure();
  void tidy();

  const Config& config_;
  Group world_;
  Log log_;
  std::optional<Group> writers_;  // the background's own
  std::shared_ptr<Snapshot> snapshot_;
  std::shared_future<Path> result_;
  std::map<Path, std::function<void()>> prunings_;  // by folder
  std::set<Path> abandoned_;
  bool diverged_ = false;
  int64_t updates_unheard_ = 0;  // since the save ended, without a call of `wait`
  bool warned_ = false;
  device::Worker worker_;  // last, so that it stops first
};

}  // namespace deepshard::checkpoints
