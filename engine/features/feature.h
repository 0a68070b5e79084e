#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/checkpoints/training_state.h>
#include <deepshard/engine/step/step.h>
#include <deepshard/torch_ext/dispatch_mode.h>

namespace deepshard::engine {

/// What features ask of a forward pass.
struct ForwardOptions {
  bool trains;  ///< whether a backward pass and a step will follow
  std::shared_ptr<torch_ext::DispatchMode> linear_mode{};
  activation::Planner* planner = nullptr;
};

/// Something that joins the step and the checkpoint, such as FP8 or AdaScale. It overrides the
/// hooks that it needs, and is added in Engine::Impl::add_features. The hooks that get a Step run
/// on all ranks in the same order, so they may make collective calls.
class Feature {
 public:
  virtual ~Feature() = default;

  virtual void before_forward(ForwardOptions& /*options*/) {}
  /// Throws Error if a further backward pass may not follow those so far.
  virtual void check_backward(const GradAccumulator& /*accumulator*/) const {}

  /// Whether it reads a step's result during that step, so that a GPU cannot run ahead of the host.
  virtual bool needs_host_sync() const { return false; }
  virtual void after_reduce(Step& /*step*/) {}
  virtual void before_update(const Step& /*step*/) {}
  virtual void after_update(const Step& /*step*/) {}
  /// After the step has been timed.
  virtual void after_step(const Step& /*step*/) {}
  /// When the host has a step's result, which on a GPU may be during the next step. Not collective.
  virtual void on_commit(const Update& /*update*/, const checkpoints::Counters& /*counters*/) {}

  /// Neither is collective.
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

  /// Destroys them, the last first.
  void clear() {
    while (!all_.empty()) all_.pop_back();
  }

 private:
  std::vector<std::unique_ptr<Feature>> all_;
};

}  // namespace deepshard::engine
