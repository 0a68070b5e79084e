#pragma once

#include <deepshard/checkpoints/writer.h>
#include <deepshard/engine/failure_guard.h>
#include <deepshard/engine/step/optimizer_stepper.h>

namespace deepshard::engine {

/// Saves and loads checkpoints between steps: the model, the optimizer, and each feature's state.
class CheckpointManager final : public Feature {
 public:
  /// `log` receives only the warning that a checkpoint has failed.
  CheckpointManager(const Environment& environment, ShardedModel& model, OptimizerStepper& stepper,
                    const GradAccumulator& accumulator, const Features& features,
                    FailureGuard& guard, Log log);

  // These implement Engine's `save`, `load`, `is_saving` and `wait_for_save`.
  void save(const std::filesystem::path& folder, const SaveOptions& options);
  Loaded load(const std::filesystem::path& path, const LoadOptions& options);
  bool is_saving() const { return writer_.is_busy(); }
  std::filesystem::path wait() { return writer_.wait(); }

  /// Copies what a checkpoint that is being written still needs. Call it before any parameter or
  /// optimizer state changes.
  void before_mutation() { writer_.stage_snapshot(); }

  void on_commit(const Update& update, const checkpoints::Counters& /*counters*/) override {
    writer_.on_loss(update.loss);
  }

 private:
  checkpoints::TrainingState training_state() const;
  void quiesce(Phase phase);
  void resume(const checkpoints::Manifest& manifest, bool fork);

  const Environment& environment_;
  ShardedModel& model_;
  OptimizerStepper& stepper_;
  const GradAccumulator& accumulator_;
  const Features& features_;
  FailureGuard& guard_;
  checkpoints::CheckpointWriter writer_;
};

}  // namespace deepshard::engine
