#pragma once

#include <deepshard/engine/features/expert_balance.h>
#include <deepshard/engine/features/verify.h>
#include <deepshard/engine/passes.h>
#include <deepshard/parallel/pipeline/runner.h>

namespace deepshard::engine {

/// Runs a Pipeline's batches through the schedule, with the engine's usual passes. All calls are
/// collective.
class PipelineExecutor {
 public:
  PipelineExecutor(const Environment& environment, ShardedModel& model, Passes& passes,
                   const GradAccumulator& accumulator, Verify& verify, ExpertBalance& balance,
                   FailureGuard& guard);

  /// Accumulates the gradients of a batch. The caller takes the optimizer step.
  void accumulate(std::span<const MicroBatch> micro, bool verified);
  /// Logs the table of `wall_clock_breakdown` if it is due. Call it after the optimizer step.
  void log_times(int64_t step);

  // These implement Engine's `eval_batch`, `predict_batch` and `pipeline_report`.
  void verify_undivided(const Pipeline& undivided, const MicroBatch& given);
  double eval_batch(std::span<const MicroBatch> micro);
  std::vector<pipeline::Values> predict_batch(std::span<const MicroBatch> micro);
  PipelineReport report() { return take_report(times_to_report_); }

 private:
  using Forward = std::function<void(const std::function<void()>&)>;
  using Backward = std::function<void(const at::Tensor& root, int64_t micro)>;

  pipeline::Batch begin_batch(pipeline::Task task, std::span<const MicroBatch> micro);
  pipeline::Runner::Result run_batch(pipeline::Task task, const pipeline::Batch& batch,
                                     const Forward& forward, const Backward& backward = {});
  void measure_expert_load(const pipeline::Batch& batch);
  at::Tensor run_reference(const pipeline::Batch& batch, Verifier& verifier);
  pipeline::Runner::Result infer(pipeline::Task task, const pipeline::Batch& batch);
  PipelineReport take_report(pipeline::StageTimers& times) const;

  const Environment& environment_;
  ShardedModel& model_;
  Passes& passes_;
  const GradAccumulator& accumulator_;
  Verify& verify_;
  ExpertBalance& balance_;
  FailureGuard& guard_;
  Forward forward_ = [this](const std::function<void()>& work) { passes_.forward(work); };
  pipeline::Runner runner_;
  pipeline::StageTimers times_to_log_;
  pipeline::StageTimers times_to_report_;
};

}  // namespace deepshard::engine
