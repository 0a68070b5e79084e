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

/// One recomputed call. It keeps its autograd graph, and drops only what the graph's nodes saved,
/// so tensors in containers and inputs that need no gradient need no special care. It lives as long
/// as any of those saved tensors would have.
class CheckpointedRegion : public std::enable_shared_from_this<CheckpointedRegion> {
 public:
  /// `engine` may be null.
  CheckpointedRegion(std::string name, CheckpointedCall call, CheckpointScope* engine);

  /// Before the first pass ends.
  void follow(Planner::Choice choice, bool offloads);

  OpTrace& trace() { return trace_; }
  ActivationStore* store() const { return store_.get(); }
  /// The distinct tensors of the call, during the first pass.
  std::span<const at::Tensor> arguments() const { return arguments_; }

  torch_ext::UnpackHook save(const at::Tensor& tensor, const std::shared_ptr<void>& owner);
  SavedMatmuls& saved_matmuls() { return matmuls_; }

  /// Ends the first pass. Inside another region, `outer` takes the arguments, and drops them too.
  void drop_saved(const torch_ext::PackHook* outer);
  void release_arguments();

  // For a region whose arguments are not kept, but rebuilt.

  /// Ends the first pass. When backward needs the region, `rebuild` must call `recompute_on`.
  void drop_for(std::function<void()> rebuild);
  /// Runs the whole call again. With `refill`, what it saves goes back to the graph.
  void recompute_on(std::vector<at::Tensor> arguments, bool refill);
  /// Runs other work in the state of the first pass. What it writes to outside tensors is lost.
  void run_with(const std::function<void()>& work) const;
  bool has_saved() const { return !saved_.empty(); }

 private:
  std::vector<Input> take_inputs();
  int64_t saved_bytes() const;
  at::Tensor fetch(const std::shared_ptr<SavedTensors::Saved>& saved);
  void recompute();
  std::vector<at::Tensor> past_arguments(MutatedInputCopies& past);
  /// Both return what the call has saved.
  std::vector<at::Tensor> run_again(std::span<const at::Tensor> arguments,
                                    MutatedInputCopies& past);
  std::vector<at::Tensor> run_until_all_are_saved(std::span<const at::Tensor> arguments,
                                                  RecomputeChecker& checker);

  OpTrace trace_;
  std::function<void(std::span<const at::Tensor>)> call_;
  std::vector<at::Tensor> arguments_;
  std::vector<at::Tensor> first_values_;      // aliases, which no edit of a shape reaches
  std::vector<std::optional<size_t>> slots_;  // which argument each tensor of the call is
  std::shared_ptr<ActivationStore> store_;
  std::shared_ptr<const ModelView> model_;
  torch_ext::ContextSnapshot context_;
  RecomputeState snapshots_;
  bool in_place_;  // its inputs, wherever the store would put them
  bool may_offload_ = true;
  bool offloads_ = false;
  std::unique_ptr<MemoryProfiler::Entry> entry_;

  std::function<std::vector<at::Tensor>()> kept_arguments_;
  std::function<void()> rebuild_;
  SavedMatmuls matmuls_{store_.get()};
  SavedTensors saved_;
  std::recursive_mutex mutex_;
};

}  // namespace deepshard::activation
