#pragma once

#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/engine/failure_guard.h>
#include <deepshard/engine/features/loss_scaling.h>
#include <deepshard/engine/step/optimizer_stepper.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/torch_ext/autocast.h>
#include <deepshard/zero/gather/gather_guard.h>

namespace deepshard::engine {

/// Runs the forward and backward passes of micro-batches.
class Passes {
 public:
  Passes(const Environment& environment, ShardedModel& model, OptimizerStepper& stepper,
         GradAccumulator& accumulator, const Features& features, const LossScaling& loss_scaling,
         FailureGuard& guard, PhaseTimers& timers,
         std::shared_ptr<activation::ActivationStore> store);

  /// Runs `work` inside a ForwardPass.
  void forward(const std::function<void()>& work);

  /// Throws Error if a backward pass with these options may not follow the accumulated ones.
  void check_backward(const BackwardOptions& options) const;
  /// Collective. Adds the gradient of a loss, which may be undefined. Stages 0 and 1 reduce the
  /// gradients only in the `last` pass of a step.
  void backward(const at::Tensor& loss, const BackwardOptions& options, bool last);
  void end_micro_batch();

  double loss_factor(const BackwardOptions& options) const {
    return options.scale_wrt_gas ? loss_scaling_.factor() : loss_scaling_.scale();
  }
  comm::CallLog* call_log() const { return stepper_.call_log(); }
  activation::ActivationStore& store() const { return *store_; }

 private:
  friend class ForwardPass;

  const Environment& environment_;
  ShardedModel& model_;
  OptimizerStepper& stepper_;
  GradAccumulator& accumulator_;
  const Features& features_;
  const LossScaling& loss_scaling_;
  FailureGuard& guard_;
  PhaseTimers& timers_;
  std::shared_ptr<activation::ActivationStore> store_;
};

/// While a ForwardPass exists, this thread's operators run as the config specifies.
class ForwardPass {
 public:
  explicit ForwardPass(Passes& passes);

  void note_fault(const std::exception& fault) const;
  /// Ends the pass. Call it last, even while an exception propagates. It is collective if the ranks
  /// have had to agree on which parameters to gather.
  void finish() const;

 private:
  Passes& passes_;
  ForwardOptions options_;
  comm::CallLog::Scope logged_;  // only if a step will follow, and compare the log
  kernels::CpuOptionsGuard cpu_options_;
  torch_ext::ContextGuard sequence_;
  zero::GatherGuard gathering_;
  torch_ext::NoAutocastCacheGuard fresh_casts_;
  precision::MixedTypeGuard mixed_types_;
  precision::AutocastGuard autocast_;
  activation::CheckpointScope checkpointing_;
  device::DeferredAssertsGuard asserts_;
  std::optional<torch_ext::DispatchModeGuard> linear_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Collective. Creates the store for activation checkpointing that the config describes.
std::shared_ptr<activation::ActivationStore> make_activation_store(const Environment& environment,
                                                                   at::Device where);

}  // namespace deepshard::engine
