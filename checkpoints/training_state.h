#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/zero/optim/optimizer.h>

namespace deepshard::checkpoints {

/// The model and the optimizer of a live engine, as a checkpoint sees them.
struct TrainingState {
  const Config& config;
  const ModelView& model;
  const zero::FlatParams& params;
  zero::ShardedOptimizer& optimizer;
  /// Null unless the tensor of that name is in a layer that other pipeline stages have too.
  std::function<const Group*(const std::string& name)> tied_group_of;
};

/// What the engine's features add to a checkpoint.
struct StateDict {
  Counters counters;
  /// These must be equal on all ranks of a pipeline stage. Start each name with the feature's own,
  /// as in "fp8/...".
  std::map<std::string, at::Tensor> tensors{};
};

/// The same, as it comes back on any layout.
struct LoadedState {
  bool resumes;  ///< false if only the parameters and buffers are being loaded
  const Counters& counters;
  /// From whichever stage had it. It is undefined if none did, and unless the load `resumes`.
  std::function<at::Tensor(const std::string& name)> tensor;
};

}  // namespace deepshard::checkpoints
