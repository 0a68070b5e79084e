#pragma once

#include <deepshard/config_schemas/schedule.h>
#include <deepshard/zero/grads/grad_buckets.h>
#include <deepshard/zero/optim/optimizer_factory.h>

namespace deepshard::zero {

struct OptimizerStep {
  const GradBuckets& gradients;
  /// Says for each parameter whether any rank has used it. The others get no decay and no momentum
  /// step.
  const std::vector<bool>& used;
  std::span<const OptimizerConfig> options;  ///< by parameter
  double gradient_scale;                     ///< unscales, averages and clips
  /// If it is defined, this kernels::StepDecision on the device replaces `gradient_scale`, and may
  /// skip the step. It is only for an optimizer that `supports_device_skip`.
  at::Tensor decision{};
};

/// Holds an optimizer's state on this rank, in the form that a checkpoint stores.
struct OptimizerState {
  struct Moment {
    std::string name;
    storage::OffloadedTensor values;
    int64_t start;  ///< where the parameter's first element is, or would be, in `values`
  };
  struct OfParam {
    int64_t steps = 0;
    std::vector<Moment> moments{};
  };

  std::vector<OfParam> params;
  std::vector<double> learning_rates{};  ///< by group, if the optimizer keeps them itself
  std::string archive{};                 ///< all the state of an optimizer without a `family`
};

/// Reads a checkpoint's optimizer state, cut to this rank's layout.
struct OptimizerStateReader {
  std::function<int64_t(size_t param)> steps;
  std::function<std::vector<std::string>(size_t param)> moments;
  /// Returns the elements that this rank owns, flattened.
  std::function<at::Tensor(size_t param, const std::string& moment)> read;
  std::vector<double> learning_rates;
  std::string archive;
};

/// Updates the elements of the parameters that this rank owns. FusedOptimizer implements the
/// config's optimizers, and ClientOptimizer runs the application's optimizer.
class ShardedOptimizer {
 public:
  virtual ~ShardedOptimizer() = default;

  virtual void step(const OptimizerStep& step) = 0;
  /// Whether an accelerator does all the work, so that it can skip a step without the host.
  virtual bool supports_device_skip() const { return false; }
  /// Takes back the count of the last step, which the device has skipped.
  virtual void undo_step_count(const std::vector<bool>& /*used*/) {}

  /// Whether the optimizer can train a parameter that was frozen when the optimizer was created.
  virtual bool can_unfreeze() const = 0;
  /// Creates the state for a bucket that was frozen. Throws Error if the optimizer cannot.
  virtual void unfreeze(size_t bucket) = 0;

  /// Optimizers of one family can continue from each other's state, on any layout. The family is
  /// empty if the state is known only as an archive.
  virtual std::string_view family() const = 0;
  /// An archive can be loaded only where this string is the same as when it was saved.
  virtual std::string archive_layout() const { return {}; }
  virtual OptimizerState state() = 0;
  virtual void load_state(const OptimizerStateReader& saved) = 0;

  /// Returns the optimizer that the application can reach and step a scheduler on, or null. The
  /// next two functions are only for such an optimizer, which keeps its own learning rates.
  virtual torch::optim::Optimizer* client() const { return nullptr; }
  /// Sets the first group's learning rate, and keeps the ratios that the groups had at the start.
  virtual void set_lr(double /*lr*/) {}
  /// Calls LoadedLr::undo_repeated_decay for each group, and returns whether any decay was undone.
  virtual bool undo_repeated_decay() { return false; }
};

}  // namespace deepshard::zero
