// A LibTorch scheduler has no state to load, so programs step it up to the saved count. It
// multiplies the present rate, and so repeats the decay that a loaded rate already has.
#pragma once

#include <torch/optim/optimizer.h>

namespace deepshard::zero {

/// From now on, LibTorch's own optimizers note the calls of `set_lr` on their groups.
void record_rate_changes(torch::optim::Optimizer& optimizer);

/// The rate of one parameter group, from a load until the next update.
class LoadedLr {
 public:
  /// Sets the rate. `first` is the one with which the optimizer was made.
  LoadedLr(torch::optim::OptimizerOptions& options, double first, double loaded);

  /// Takes a repeated decay out, and returns whether there was one. Throws Error if it cannot tell
  /// that from a change that is meant.
  bool undo_repeated_decay(torch::optim::OptimizerOptions& options) const;

 private:
  double first_;
  double loaded_;
};

}  // namespace deepshard::zero
