#pragma once

#include <deepshard/checkpoints/capture.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/checkpoints/options.h>
#include <deepshard/common/log.h>
#include <deepshard/device/worker.h>

#include <future>
#include <set>

namespace deepshard::checkpoints {

/// Writes checkpoints in the background, one at a time, and removes old ones.
class CheckpointWriter {
 public:
  CheckpointWriter(const Config& config, Group world, Log log);
  /// Finishes the checkpoint that is being written.
  ~CheckpointWriter();
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  /// Collective. Starts to write a checkpoint. `manifest` must already have the counters and the
  /// settings.
  void start(const TrainingState& state, const StateDict& features, Manifest manifest,
             const Path& folder, const SaveOptions& options);
  /// Copies what the checkpoint in progress still needs. Call it before any parameter or optimizer
  /// state changes.
  void stage_snapshot();
  /// Receives each step's loss. Old checkpoints are removed only after a step has shown that the
  /// new one's parameters give a finite loss, or if there is no further step.
  void on_loss(double loss);

  /// Cancels the pending removal of old checkpoints, since one of them may be wanted.
  void keep_all() {
    prunings_.clear();
    worker_.wait_until_idle();
  }

  /// Records that the run has gone back to this checkpoint. Later ones no longer count among those
  /// to keep, since they may be bad.
  void go_back_to(const Path& checkpoint_dir);

  bool is_busy() const;
  /// Waits for the last checkpoint and returns its path, or throws Error if it failed. Each
  /// checkpoint is reported once, and later calls return an empty path.
  Path wait();

 private:
  Path write(Snapshot& snapshot, Manifest manifest, const Path& folder) const;
  void warn_of_failure();
  void start_pruning();

  const Config& config_;
  Group world_;
  Log log_;
  std::optional<Group> writers_;  // the background thread's group
  std::shared_ptr<Snapshot> snapshot_;
  std::shared_future<Path> result_;
  std::map<Path, std::function<void()>> prunings_;  // by folder
  std::set<Path> abandoned_;
  bool diverged_ = false;
  int64_t steps_since_done_ = 0;  // since the write ended, without a call of `wait`
  bool warned_ = false;
  device::Worker worker_;  // last, so that it stops first
};

}  // namespace deepshard::checkpoints
