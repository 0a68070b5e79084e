#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/config_schemas/config.h>

#include <functional>
#include <memory>
#include <vector>

namespace deepshard::zero {
class ShardedInit;
}

namespace deepshard::engine {

/// Corresponds to one of the `param_groups` of a PyTorch optimizer.
struct ParamGroup {
  std::vector<at::Tensor> params;
  OptimizerConfig options;
};

/// The settings that only a binding to another language needs. The defaults are those of C++.
struct BindingOptions {
  /// Returns the hyperparameters, which then replace those of the config's optimizer and scheduler.
  /// It is called when the engine is created, and in every optimizer step. All groups have the same
  /// type of optimizer. With Options::optimizer, only their learning rates count. An engine without
  /// any group is for inference.
  std::function<std::vector<ParamGroup>()> param_groups{};
  /// Whether the application has an optimizer or a scheduler, so that the config's are not used.
  bool client_optimizer = false;
  bool client_schedule = false;
  /// Whether a backward pass may run others inside it, as reentrant checkpointing does.
  bool nested_backward = false;
  /// Whether `save` may be called while gradients wait for a step. It then leaves them out.
  bool saves_while_accumulating = false;
  /// Holds the shards of a model that was built before the engine. It may hold other models' too.
  std::shared_ptr<zero::ShardedInit> sharded_init{};
};

}  // namespace deepshard::engine
