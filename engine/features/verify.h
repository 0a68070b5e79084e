#pragma once

#include <deepshard/engine/failure_guard.h>
#include <deepshard/engine/features/verifier.h>
#include <deepshard/engine/step/optimizer_stepper.h>

namespace deepshard::engine {

/// Connects a Verifier to the steps for which the application calls `verify`.
class Verify final : public Feature {
 public:
  Verify(const Environment& environment, ShardedModel& model, OptimizerStepper& stepper,
         const Features& features, FailureGuard& guard, OptimizerFactory client)
      : environment_(environment),
        model_(model),
        stepper_(stepper),
        features_(features),
        guard_(guard),
        client_(std::move(client)) {}

  /// Returns the verifier. The first call creates it, and is collective. Throws Error if training
  /// has begun without it.
  Verifier& start(const GradAccumulator& accumulator);
  bool is_active() const { return verifier_ != nullptr; }
  /// Destroys the verifier. `after_pass` says that a pass of the current step ran while the
  /// verifier held its memory.
  void stop(bool after_pass);

  bool needs_host_sync() const override { return is_active(); }
  void after_reduce(Step& step) override;
  void before_update(const Step& step) override;
  void after_update(const Step& step) override;
  void load_state(const checkpoints::LoadedState& /*state*/) override { stop(false); }

 private:
  const Environment& environment_;
  ShardedModel& model_;
  OptimizerStepper& stepper_;
  const Features& features_;
  FailureGuard& guard_;
  OptimizerFactory client_;
  std::unique_ptr<Verifier> verifier_;
  bool has_held_memory_ = false;  // in this step
};

}  // namespace deepshard::engine
