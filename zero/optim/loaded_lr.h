// A LibTorch scheduler has no state to load, so applications step it up to the saved count. The
// scheduler multiplies the current learning rate, and so repeats the decay that a loaded one
// already has.
#pragma once

#include <torch/optim/optimizer.h>

namespace deepshard::zero {

/// Makes a built-in LibTorch optimizer record the calls of `set_lr` on its groups.
void record_lr_changes(torch::optim::Optimizer& optimizer);

/// Tracks the learning rate of one parameter group, from a load until the next optimizer step.
class LoadedLr {
 public:
  /// Sets the learning rate to `loaded`. `first` is the one with which the optimizer was created.
  LoadedLr(torch::optim::OptimizerOptions& options, double first, double loaded);

  /// Undoes a repeated decay, and returns whether there was one. Throws Error if it cannot tell
  /// that from an intended change.
  bool undo_repeated_decay(torch::optim::OptimizerOptions& options) const;

 private:
  double first_;
  double loaded_;
};

}  // namespace deepshard::zero
