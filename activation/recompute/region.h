#pragma once

#include <deepshard/activation/checkpoint_forward.h>
#include <deepshard/activation/checkpoint_scope.h>
#include <deepshard/activation/recompute/checker.h>
#include <deepshard/activation/recompute/saved_matmuls.h>
#include <deepshard/activation/recompute/saved_tensors.h>
#include <deepshard/activation/recompute/state.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/torch_ext/context_snapshot.h>

#include <deque>
#include <mutex>

namespace deepshard::activation {

/// Represents one call of `checkpoint`. The region keeps its autograd graph, and drops only the
/// tensors that the graph's nodes saved, so tensors in containers and inputs that need no gradient
/// need no special care. It lives as long as any of those saved tensors would have.
class CheckpointedRegion : public std::enable_shared_from_this<CheckpointedRegion> {
 public:
  /// `scope` is null outside an engine.
  CheckpointedRegion(std::string name, CheckpointedCall call, CheckpointScope* scope);

  /// Applies the planner's choice. This must be called before the forward pass ends.
  void apply_choice(Planner::Choice choice, bool offloads);

  OpTrace& trace() { return trace_; }
  ActivationStore* store() const { return store_.get(); }
  /// Returns the call's distinct tensors. They are available only during the forward pass.
  std::span<const at::Tensor> arguments() const { return arguments_; }

  torch_ext::UnpackHook save(const at::Tensor& tensor, const std::shared_ptr<void>& owner);
  SavedMatmuls& saved_matmuls() { return matmuls_; }
  SavedMatmuls& saved_head() { return head_; }

  /// Ends the forward pass. Inside another region, that region's pack hook `outer` takes the
  /// arguments, and drops them too.
  void drop_saved(const torch_ext::PackHook* outer);
  void release_arguments();

  // The next functions are for reversible blocks, whose arguments are reconstructed, not stored.

  /// Ends the forward pass. When backward needs the region, `rebuild` must call `recompute_on`.
  void drop_for(std::function<void()> rebuild);
  /// Runs the entire call again. With `refill`, the tensors that it saves go back into the graph.
  void recompute_on(std::vector<at::Tensor> arguments, bool refill);
  /// Runs `work` in the context of the forward pass. Its writes to outside tensors are discarded.
  void run_with(const std::function<void()>& work) const;
  bool has_saved() const { return !saved_.empty(); }

 private:
  void run_in_forward_state(const std::function<void()>& work) const;
  std::vector<Input> take_inputs();
  int64_t saved_bytes() const;
  at::Tensor fetch(const std::shared_ptr<SavedTensors::Saved>& saved);
  void recompute();
  std::vector<at::Tensor> restore_arguments(MutatedInputCopies& originals);
  /// The next two functions return the tensors that the call has saved for backward.
  std::vector<at::Tensor> run_again(std::span<const at::Tensor> arguments,
                                    MutatedInputCopies& originals);
  std::vector<at::Tensor> run_until_all_are_saved(std::span<const at::Tensor> arguments,
                                                  RecomputeChecker& checker);

  OpTrace trace_;
  std::function<void(std::span<const at::Tensor>)> call_;
  std::vector<at::Tensor> arguments_;
  std::vector<at::Tensor> forward_values_;    // aliases, safe from in-place reshaping
  std::vector<std::optional<size_t>> slots_;  // which argument each tensor of the call is
  std::shared_ptr<ActivationStore> store_;
  std::shared_ptr<const ModelView> model_;
  torch_ext::ContextSnapshot context_;
  std::shared_ptr<PassModes> pass_modes_;  // null if the region has looked at all modules itself
  RecomputeState snapshots_;
  bool in_place_;  // the inputs stay where they are, and bypass the store
  bool may_offload_ = true;
  bool offloads_ = false;
  std::unique_ptr<MemoryProfiler::Entry> entry_;

  std::function<std::vector<at::Tensor>()> fetch_inputs_;
  std::function<void()> rebuild_;
  SavedMatmuls matmuls_{SavedMatmuls::Use::selective, store_.get()};
  SavedMatmuls head_{SavedMatmuls::Use::head, store_.get()};
  SavedTensors saved_;
  std::recursive_mutex mutex_;
};

}  // namespace deepshard::activation
