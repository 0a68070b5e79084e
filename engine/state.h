#pragma once

#include <deepshard/activation/store/store.h>
#include <deepshard/checkpoints/writer.h>
#include <deepshard/engine/features/adascale.h>
#include <deepshard/engine/features/budget.h>
#include <deepshard/engine/features/reporter.h>
#include <deepshard/engine/features/verifier.h>
#include <deepshard/engine/lr_scheduler.h>
#include <deepshard/engine/pending_step.h>
#include <deepshard/monitors/monitors.h>
#include <deepshard/parallel/pipeline/runner.h>
#include <deepshard/precision/loss_scaler.h>

namespace deepshard {

/// The order of work in a training step.
class Engine::State {
 public:
  State(const Factory& factory, const ConfigSource& source, const Options& options,
        const Group& world);
  ~State();
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void backward(const at::Tensor& loss, const BackwardOptions& options);
  /// `forward` runs `loss_of` in the engine's scope.
  void verify(const std::function<at::Tensor()>& loss_of,
              const std::function<at::Tensor()>& forward, const BackwardOptions& options);
  StepResult step(std::optional<bool> boundary);
  StepResult flush();
  at::Tensor gradient(const at::Tensor& param);

  using Scope = std::function<void(const std::function<void()>&)>;
  StepResult train_batch(std::span<const MicroBatch> micro, const Scope& forward, bool verified);
  double eval_batch(std::span<const MicroBatch> micro, const Scope& forward);
  std::vector<pipeline::Values> predict_batch(std::span<const MicroBatch> micro,
                                              const Scope& forward);
  PipelineReport pipeline_report();

  void save(const std::filesystem::path& folder, const SaveOptions& options);
  Loaded load(const std::filesystem::path& path, const LoadOptions& options);

  /// Null while checks are to be made at once.
  std::shared_ptr<device::DeferredAsserts> deferred_asserts() const;

  const engine::ResolvedConfig agreement;
  const Config& config = agreement.config;
  const Mesh mesh;
  const torch_ext::CpuOptions cpu_options;
  const std::shared_ptr<const void> determinism;  ///< may be null
  engine::Reporter reporter;
  std::unique_ptr<engine::ShardedModel> shards;
  std::shared_ptr<activation::ActivationStore> store;
  std::unique_ptr<engine::Budget> budget;  ///< may be null
  std::unique_ptr<checkpoints::CheckpointWriter> saver;
  std::string forward_fault;  ///< what the last forward threw

 private:
  void check_pass(const BackwardOptions& options) const;
  void add_gradient(const at::Tensor& given, const BackwardOptions& options);
  /// `loss` may be undefined.
  void run_backward(const at::Tensor& loss, const BackwardOptions& options, bool last_pass);
  void start_verifying();
  void refuse_pipeline(std::string_view call) const;

  pipeline::Runner& runner() const;
  pipeline::Batch begin_batch(pipeline::Task task, std::span<const MicroBatch> micro);
  pipeline::Runner::Result run_batch(
      pipeline::Task task, const pipeline::Batch& batch, const Scope& forward,
      const std::function<void(const at::Tensor&, int64_t)>& backward = {});
  pipeline::Runner::Result infer(pipeline::Task task, const pipeline::Batch& batch,
                                 const Scope& forward);
  at::Tensor reference(const pipeline::Batch& batch);
  PipelineReport take_report(pipeline::StageTimers& times) const;
  /// An update that the engine's own books do not have yet.
  struct Pending {
    std::shared_ptr<engine::PendingStep> outcome;
    std::vector<bool> used;
    bool gated;  ///< the optimizer has counted it, though the device may have skipped it
  };

  std::shared_ptr<engine::PendingStep> update();
  void update_now(engine::PendingStep& outcome, const engine::HostStats& totals,
                  const config::Hyperparams& rates);
  void advance_fp8();
  bool runs_ahead() const;
  void compare_replicas();
  void catch_up();
  void book_pending();
  void book(const Pending& pending);
  void finish_alone() noexcept;
  double loss_factor() const;
  void attempt(engine::Phase phase, const std::function<void()>& work);
  /// As `attempt`, for work that has changed nothing when it throws AllRanksError.
  void attempt_safely(engine::Phase phase, const std::function<void()>& work);
  void settle_loaded_rates();
  void quiesce(engine::Phase phase);
  void resume(const checkpoints::Manifest& manifest);
  void check_not_failed() const;
  void trim_cache(int64_t idle_updates) const;

  OptimizerFactory client_optimizer_;
  std::unique_ptr<engine::LRScheduler> schedule_;
  std::optional<precision::LossScaler> scaler_;
  std::optional<engine::AdaScale> adascale_;
  std::unique_ptr<engine::Verifier> verifier_;
  std::unique_ptr<pipeline::Runner> runner_;  // null unless the model is a Pipeline
  pipeline::StageTimers times_to_log_;
  pipeline::StageTimers times_to_report_;
  engine::GradAccumulator window_;
  std::unique_ptr<monitors::Monitors> monitors_;
  checkpoints::Counters counters_;
  int64_t own_updates_ = 0;  // of this process
  std::optional<Pending> pending_;
  std::shared_ptr<device::DeferredAsserts> checks_ = std::make_shared<device::DeferredAsserts>();
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::optional<std::string> failure_;
};

}  // namespace deepshard
