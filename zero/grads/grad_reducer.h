#pragma once

#include <deepshard/device/streams.h>
#include <deepshard/torch_ext/backward_pass.h>
#include <deepshard/zero/gather/gatherer.h>
#include <deepshard/zero/grads/grad_buckets.h>
#include <deepshard/zero/params/flat_params.h>

#include <deque>
#include <map>
#include <optional>
#include <vector>

namespace deepshard::zero {

/// Collects the gradients of one optimizer step, summed over backward passes and ranks.
///
/// It receives them from autograd, and reduces a bucket as soon as it is complete: in every pass at
/// stages 2 and 3, and otherwise in the last. All ranks reduce the buckets in the same order,
/// whatever order they fill in.
class GradReducer final : private torch_ext::GradientSink, private Reductions {
 public:
  /// `allocator` provides the chunks of stages 2 and 3.
  GradReducer(const FlatParams& params, ParamGatherer& gatherer, const Config& config,
              storage::OffloadAllocator& allocator);

  /// Makes room for a bucket that was frozen.
  void unfreeze(size_t bucket);

  /// Accepts the gradients of nested backward passes from now on. It costs one small collective
  /// in each pass that reduces.
  void allow_nested_passes() { nested_.emplace(); }

  /// Adds the gradient of a loss. An undefined loss adds nothing, but takes part in the
  /// collectives, which have all finished when this returns. The loss counts `count` times in the
  /// mean.
  void add(const at::Tensor& loss, torch_ext::BackwardPass::Factors factors, bool retain_graph,
           bool last_pass, int64_t count);

  /// Reduces the buckets that have not been reduced yet.
  void finish();
  /// Sums the gradients of the parameters that are tied across pipeline stages. It must be called
  /// once, after `finish`.
  void join_stages();
  /// Holds the reduced gradients after `finish`.
  const GradBuckets& buckets() const { return buckets_; }
  /// Returns AdaScale's statistics, after `join_stages`, as two rows like GradBuckets::squares. The
  /// first row adds up the squares of each pass, divided by its count. The second has the squares
  /// of the sum. In both, a tied parameter counts on each of its stages.
  const at::Tensor& variance_stats() const { return variance_stats_; }

  /// Whether a pass on this rank has reached the parameter.
  bool used(size_t param) const { return used_[param]; }

  void clear();

 private:
  bool belongs_elsewhere(const at::Tensor& leaf) const override {
    return FlatParams::is_owned(leaf);
  }
  bool is_weighted(size_t param) const override {
    return flat_.placement_of(param).is_expert_parallel();
  }
  bool accepts_in_place(size_t param) const override { return buckets_.accepts_in_place(param); }
  Slot open(size_t param) override;
  void complete(size_t param) override;
  int ranks() const override { return group_.size(); }
  void expect_collectives(size_t count) override;
  size_t ready() const override;
  void launch_first(size_t count) override;

  void add_pass(const at::Tensor& loss, torch_ext::BackwardPass::Factors factors,
                bool retain_graph);
  bool has_late_gradients() const;
  void measure_pass(size_t param);
  void choose_order(const torch_ext::BackwardPass& pass);
  void coalesce_layers();
  void require_no_stray_gradient() const;
  void run(torch_ext::BackwardPass& pass, torch_ext::BackwardPass::Factors factors,
           bool retain_graph);

  const FlatParams& flat_;
  ParamGatherer& gatherer_;
  GradBuckets buckets_;
  Group group_;
  device::StreamFence fence_;  // autograd runs each node on the stream of its forward

  std::vector<size_t> missing_;  // by bucket: the parameters yet to complete in this pass
  std::vector<bool> used_;
  at::Tensor variance_stats_;  // undefined without AdaScale
  int64_t count_ = 1;
  /// Holds the gradients of this pass that have yet to be measured, and whether each is stored
  /// apart from the sum of the earlier passes.
  std::map<size_t, std::pair<at::Tensor, bool>> unmeasured_;
  std::optional<torch_ext::NestedGradients> nested_;
  std::vector<size_t> order_;
  std::vector<size_t> ends_;  // by place in `order_`: the end of the buckets that share its call
  int64_t coalescing_limit_;
  bool order_chosen_ = false;
  bool is_last_pass_ = false;
  bool reducing_ = false;
  size_t launched_ = 0;
  size_t collectives_left_ = 0;
};

}  // namespace deepshard::zero
