#pragma once

#include <deepshard/comm/call_log.h>
#include <deepshard/engine/features/feature.h>

namespace deepshard::engine {

/// Owns the optimizer, the learning-rate schedule and the counts of steps.
///
/// Asynchronous steps: on an accelerator, the host does not wait for the gradient's norm. The
/// device itself decides whether to skip the step, and the host reads the result during the next
/// one. By then it must know, because a skipped step advances neither the schedule nor the
/// optimizer's counts.
class OptimizerStepper {
 public:
  /// Collective.
  OptimizerStepper(const Environment& environment, ShardedModel& model, const Features& features,
                   const Options& options);

  // These are the parts of a step, in order. All but the first are collective.
  /// Counts the step, and decides whether it is asynchronous.
  void begin(Step& step);
  /// Measures the loss and the gradient's norm, and takes the learning rate from the schedule.
  void prepare(Step& step);
  /// Throws on all ranks if they differ in a call that has gone to the call log.
  void compare_calls(const std::string& label = "step: the digest of the calls") const;
  /// Clips, updates and all-gathers the parameters, and clears the gradients.
  void apply(Step& step);

  /// Reads the last step's result, if it has not been read, and hands it to the features. It is
  /// collective only if a deferred assert has failed.
  void commit_pending();
  bool has_pending() const { return pending_.has_value(); }
  /// Replaces `commit_pending` when the engine ends, because the other ranks may be gone. It reads
  /// the result only if `commits` is true.
  void shut_down(bool commits) noexcept;

  /// Unfreezes the frozen parameters that now need a gradient or are flagged in `also`, and creates
  /// their optimizer state. It is collective if there are any.
  void unfreeze(const std::vector<bool>& also = {});
  /// After a load, undoes a decay that the application's scheduler has repeated.
  void settle_loaded_lr();

  zero::ShardedOptimizer& optimizer() const { return *optimizer_; }
  checkpoints::Counters& counters() { return counters_; }
  /// Returns the deferred asserts that the next step reads.
  device::DeferredAsserts& asserts() const { return *asserts_; }
  /// Returns the deferred asserts, or null while asserts must be checked at once.
  std::shared_ptr<device::DeferredAsserts> deferred_asserts() const;
  /// Returns the log for the NCCL calls of a step, or null if each must be compared at once.
  comm::CallLog* call_log() const;

 private:
  struct Pending {
    std::shared_ptr<PendingStep> result;
    std::vector<bool> used;
    bool is_async;  ///< the optimizer has counted it, though the device may have skipped it
  };

  bool is_async() const {
    return supports_device_skip_ && optimizer_->supports_device_skip() &&
           !features_.need_host_sync();
  }
  void commit(const Pending& pending);

  const Environment& environment_;
  ShardedModel& model_;
  const Features& features_;
  std::unique_ptr<zero::ShardedOptimizer> optimizer_;
  bool supports_device_skip_;  // on all pipeline stages
  bool can_log_calls_;         // on all ranks
  LRScheduler scheduler_;
  checkpoints::Counters counters_;
  int64_t process_steps_ = 0;  // taken since this engine was created
  std::optional<Pending> pending_;
  std::shared_ptr<device::DeferredAsserts> asserts_ = std::make_shared<device::DeferredAsserts>();
};

}  // namespace deepshard::engine
