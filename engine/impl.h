#pragma once

#include <deepshard/engine/checkpoint_manager.h>
#include <deepshard/engine/features/expert_balance.h>
#include <deepshard/engine/features/fp8_layers.h>
#include <deepshard/engine/pipeline_executor.h>

namespace deepshard {

/// The parts of an engine, and the order in which a step uses them.
struct Engine::Impl {
  Impl(std::unique_ptr<const engine::Environment> shared, const Engine::ViewFactory& factory,
       const Options& options);
  ~Impl();
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  void add_features(const Options& options, activation::ActivationStore& store);

  /// Checks the loss, and runs its backward pass.
  void add_gradient(const at::Tensor& loss, const BackwardOptions& options);
  StepResult optimizer_step();

  /// Throws Error if the engine has failed, or if the model is not a Pipeline.
  engine::PipelineExecutor& pipeline() const;
  /// Throws an Error that names `call` if the model is a Pipeline.
  void refuse_pipeline(std::string_view call) const;

  const std::unique_ptr<const engine::Environment> environment;
  engine::ShardedModel model;
  engine::PhaseTimers timers;
  engine::FailureGuard guard;
  engine::GradAccumulator accumulator;
  engine::Features features;
  engine::OptimizerStepper stepper;
  std::unique_ptr<engine::Passes> passes;
  std::unique_ptr<engine::PipelineExecutor> executor;  ///< null unless the model is a Pipeline
  std::shared_ptr<torch::nn::Module> module = model.view().torch_module();

  // These are the features that Engine's methods call directly.
  engine::Verify* verify = nullptr;
  engine::LossScaling* loss_scaling = nullptr;
  engine::ExpertBalance* balance = nullptr;
  engine::Fp8Layers* fp8 = nullptr;  ///< null unless FP8 is on
  engine::CheckpointManager* checkpoints = nullptr;
};

}  // namespace deepshard
