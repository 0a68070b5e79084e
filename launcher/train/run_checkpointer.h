#pragma once

#include <deepshard/launcher/train/job.h>

#include <chrono>

namespace deepshard::launcher {

/// Saves the checkpoints of a `train` run.
class RunCheckpointer {
 public:
  RunCheckpointer(Job& job, const TrainArguments& arguments, Progress& progress)
      : job_(job), arguments_(arguments), progress_(progress) {}

  /// Returns whether --save-minutes have passed since the last checkpoint, by this rank's clock.
  bool is_overdue() const;

  /// Returns whether the run has a folder, in which case its last step must be saved.
  bool has_folder() const { return arguments_.saves.output || has_saved_; }

  /// Collective. Starts writing a checkpoint, in a new folder if the run has none. If a `temporary`
  /// checkpoint fails, training continues, unless it is the `best` so far.
  void save(bool temporary, bool best = false);

  /// Collective. Waits for the checkpoint that is being written, and prints its path.
  void finish();

 private:
  void warn_if_temporary_fails(const std::function<void()>& work);

  Job& job_;
  const TrainArguments& arguments_;
  Progress& progress_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  bool temporary_ = false;  // whether the last checkpoint was temporary
  bool has_saved_ = false;
};

}  // namespace deepshard::launcher
