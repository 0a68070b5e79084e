#pragma once

#include <deepshard/launcher/train/job.h>

#include <chrono>

namespace deepshard::launcher {

/// Makes the saves of `train`.
class RunCheckpointer {
 public:
  RunCheckpointer(Job& job, const TrainArguments& arguments, Progress& progress)
      : job_(job), arguments_(arguments), progress_(progress) {}

  /// Whether --save-minutes have passed since the last save, by this rank's clock.
  bool is_overdue() const;

  /// Whether the run has a folder, so that its last step is to be saved.
  bool has_folder() const { return arguments_.saves.output || has_saved_; }

  /// Collective. Starts a save, in a new folder if there is none. If a `temporary` one fails,
  /// training goes on.
  void save(bool temporary);

  /// Collective. Waits for the save that is being written, and says so.
  void finish();

 private:
  void forgiving_temporary(const std::function<void()>& work);

  Job& job_;
  const TrainArguments& arguments_;
  Progress& progress_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  bool temporary_ = false;  // the last one
  bool has_saved_ = false;
};

}  // namespace deepshard::launcher
