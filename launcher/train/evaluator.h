#pragma once

#include <deepshard/launcher/train/job.h>

namespace deepshard::launcher {

/// Evaluates the held-out samples when that is due, and follows the lowest loss.
class Evaluator {
 public:
  Evaluator(Job& job, const TrainArguments& arguments, Progress& progress);

  /// Collective. Returns the loss before the first step, if the run is evaluated as it goes.
  std::optional<double> baseline();
  /// Returns whether an evaluation follows the step that has just been taken.
  bool is_due() const;
  /// Collective. Evaluates, and prints the loss.
  double evaluate();
  /// Returns whether the step that has just been taken has the lowest loss so far.
  bool is_best() const { return job_.work.record.best && job_.work.record.best->step == job_.step; }
  /// Prints which step was the best.
  void conclude() const;

 private:
  Job& job_;
  const EvaluationArguments& arguments_;
  Progress& progress_;
  std::optional<double> baseline_;
  bool is_regular_;  // otherwise, only the last step is evaluated
};

}  // namespace deepshard::launcher
