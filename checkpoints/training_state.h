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
  /// Returns the group of pipeline stages that share the named tensor's layer, or null if no other
  /// stage has that layer.
  std::function<const Group*(const std::string& name)> tied_group_of;
};

/// The state that the engine's features add to a checkpoint.
struct StateDict {
  Counters counters;
  /// These must be equal on all ranks of a pipeline stage. Start each name with the feature's name,
  /// as in "fp8/...".
  std::map<std::string, at::Tensor> tensors{};
};

/// A StateDict as it is loaded, on any layout.
struct LoadedState {
  bool resumes;  ///< false if only the parameters and buffers are being loaded
  const Counters& counters;
  /// Returns the named tensor from whichever stage saved it. It is undefined if none did, or if
  /// `resumes` is false.
  std::function<at::Tensor(const std::string& name)> tensor;
};

}  // namespace deepshard::checkpoints
