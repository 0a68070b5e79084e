#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/checkpoints/training_state.h>
#include <deepshard/engine/step/step.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::engine {

/// The settings of one forward pass, which features may change.
struct ForwardOptions {
  bool trains;  ///< whether a backward pass and a step will follow
  std::shared_ptr<torch_ext::DispatchMode> linear_mode{};
  activation::Planner* planner = nullptr;
};

/// Describes a backward pass that is about to run.
struct BackwardPassInfo {
  at::Tensor loss;     ///< undefined if this rank has nothing to differentiate
  double count;        ///< the loss's weight in the step's mean
  double loss_factor;  ///< the gradient of the loss that backward starts from
  bool is_reference;   ///< whether it is `verify`'s, so that the same micro-batch will follow
};

/// A feature, such as FP8 or AdaScale, takes part in the optimizer step and in checkpoints. It
/// overrides the hooks that it needs, and is added in Engine::Impl::add_features. The hooks that
/// get a Step run on all ranks in the same order, so they may make collective calls.
class Feature {
 public:
  virtual ~Feature() = default;

  virtual void before_forward(ForwardOptions& /*options*/) {}
  /// Throws Error if another backward pass may not follow the accumulated ones.
  virtual void check_backward(const GradAccumulator& /*accumulator*/) const {}

  /// These run around each backward pass, on all ranks of a pipeline stage.
  virtual void before_backward(const BackwardPassInfo& /*pass*/) {}
  virtual void after_backward() {}
  /// Returns whether the feature reads a step's result during that step, in which case the host
  /// must wait for the GPU.
  virtual bool needs_host_sync() const { return false; }
  /// Runs when the gradients are reduced, before their norm is measured.
  virtual void after_reduce(Step& /*step*/) {}
  /// Runs when the step has its hyperparams and its result, before the parameters change.
  virtual void before_update(const Step& /*step*/) {}
  /// Runs after the parameters have been updated, and also if the step was skipped.
  virtual void after_update(const Step& /*step*/) {}
  /// Runs after the step has been timed.
  virtual void after_step(const Step& /*step*/) {}
  /// Runs when the host has a step's result, which on a GPU may be during the next step. It must
  /// make no collective call.
  virtual void on_commit(const Update& /*update*/, const checkpoints::Counters& /*counters*/) {}

  /// These save and restore the feature's part of a checkpoint. They must make no collective call.
  virtual void save_state(checkpoints::StateDict& /*state*/) const {}
  virtual void load_state(const checkpoints::LoadedState& /*state*/) {}
};

/// An engine's features, in the order in which their hooks run.
class Features {
 public:
  template <class Kind, class... Args>
  Kind& add(Args&&... args) {
    return static_cast<Kind&>(
        *all_.emplace_back(std::make_unique<Kind>(std::forward<Args>(args)...)));
  }

  template <class Hook, class... Args>
  void call(Hook hook, Args&... args) const {
    for (const auto& feature : all_) std::invoke(hook, *feature, args...);
  }

  bool need_host_sync() const { return std::ranges::any_of(all_, &Feature::needs_host_sync); }

  /// Destroys the features in reverse order.
  void clear() {
    while (!all_.empty()) all_.pop_back();
  }

 private:
  std::vector<std::unique_ptr<Feature>> all_;
};

}  // namespace deepshard::engine
