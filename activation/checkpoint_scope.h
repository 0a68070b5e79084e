#pragma once

#include <deepshard/activation/budget/planner.h>
#include <deepshard/activation/recompute/state.h>
#include <deepshard/activation/store/store.h>
#include <deepshard/common/trace.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/torch_ext/execution_context.h>

#include <chrono>

namespace deepshard::activation {

/// While one is alive, the checkpointed regions that begin on this thread belong to an engine, and
/// use its store and planner.
class CheckpointScope {
 public:
  /// Without a planner, every region is recomputed.
  CheckpointScope(std::shared_ptr<ActivationStore> store, std::shared_ptr<const ModelView> model,
                  Planner* planner = nullptr);
  ~CheckpointScope();
  CheckpointScope(const CheckpointScope&) = delete;
  CheckpointScope& operator=(const CheckpointScope&) = delete;

  /// Returns this thread's innermost scope, or null.
  static CheckpointScope* current();

  const std::shared_ptr<ActivationStore>& store() const { return store_; }
  const std::shared_ptr<const ModelView>& model() const { return model_; }
  int64_t regions() const { return regions_; }
  void count_region() {
    ++regions_;
    store_->log().note_region();
  }
  Planner* planner() const { return planner_; }
  /// Returns the model's current train/eval modes.
  RecomputeState::Modes modes();
  /// Returns those that it had at the first call.
  const std::shared_ptr<PassModes>& pass_modes();

  /// Whether a region that keeps its activations is running. The planner does not handle the
  /// regions nested in it.
  bool is_keeping() const { return keeping_; }
  void set_keeping(bool keeping) { keeping_ = keeping; }

 private:
  std::shared_ptr<ActivationStore> store_;
  std::shared_ptr<const ModelView> model_;
  int64_t regions_ = 0;
  Planner* planner_;
  RecomputeState::Modes modes_;
  std::shared_ptr<PassModes> pass_modes_;
  bool keeping_ = false;
  torch_ext::ContextGuard context_;
};

/// While one is alive, `checkpoint` on this thread is an ordinary call.
class NoCheckpointGuard {
  torch_ext::ContextGuard context_{
      [](torch_ext::ExecutionContext& context) { context.checkpointing = false; }};
};

/// Implements the config's `synchronize_checkpoint_boundary` and `profile` around a region's
/// forward pass or recomputation.
class Boundary {
 public:
  enum Pass { forward, recomputation };

  /// If `store` is null, the boundary neither synchronizes nor logs.
  Boundary(ActivationStore* store, std::string_view region, Pass pass);
  /// Returns how long the pass took.
  std::chrono::duration<double> leave();

 private:
  void synchronize() const;

  ActivationStore* store_;
  std::string_view region_;
  Pass pass_;
  std::chrono::steady_clock::time_point start_;
  TraceSpan span_;
};

}  // namespace deepshard::activation
