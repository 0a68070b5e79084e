#pragma once

#include <deepshard/device/streams.h>
#include <deepshard/torch_ext/backward_pass.h>
#include <deepshard/zero/gather/gatherer.h>
#include <deepshard/zero/params/flat_params.h>

#include <deque>
#include <map>
#include <optional>
#include <vector>

namespace deepshard::zero {

/// Collects the gradients of one update, summed over passes and ranks.
///
/// Stages 0 and 1 keep whole buckets, and reduce them in place during the last pass. Later stages
/// keep only this rank's chunks: a bucket exists from its first gradient until it has been reduced,
/// in every pass. All ranks reduce the buckets in one order, whatever order they fill in.
class GradReducer final : private torch_ext::GradientSink, private Reductions {
 public:
  /// `allocator` takes the chunks of stages 2 and 3.
  GradReducer(const FlatParams& params, ParamGatherer& gatherer, const Config& config,
              OffloadAllocator& allocator);

  /// Makes room for a bucket that was dormant.
  void unfreeze(size_t bucket);

  /// Adds the gradient of a loss. An undefined loss adds nothing, but takes part in the
  /// collectives. None is still running when this returns. `count` is the weight of the loss in the
  /// mean.
  void add(const at::Tensor& loss, torch_ext::BackwardPass::Factors factors, bool retain_graph,
           bool last_pass, int64_t count);

  /// Reduces whatever has not been.
  void finish();
  /// Once, after `finish`: adds up those of weights that are tied across stages.
  void join_stages();
  /// After `finish`, this rank's share of the sums of squares: of the replicated weights, and of
  /// the split ones. They are doubles on the device.
  at::Tensor squares() const { return squares_.sum(1); }
  /// Likewise, after `join_stages` and only for AdaScale. The first row adds up the squares of each
  /// pass, divided by its count. The second has those of the sum. In both, a tied weight counts on
  /// each of its stages.
  const at::Tensor& spread() const { return spread_; }
  /// After `finish`, gives the replicated weights the gradients of the group's rank 0. Returns the
  /// sum of the squares of this rank's changes, likewise.
  at::Tensor align_replicas(const Group& tensor_group) const;

  /// Covers the bucket's `owned` range, after `finish`.
  OffloadedTensor owned(size_t bucket) const;
  /// Whether a pass on this rank has reached the weight.
  bool used(size_t param) const { return used_[param]; }

  void clear();

 private:
  struct BucketState {
    at::Tensor full;
    device::MemoryTracker::TrackedBytes tracked;  ///< for `full`
    OffloadedTensor chunk;
    size_t missing = 0;  ///< weights yet to complete in this pass
    bool reduced = false;
  };
  struct PendingReduce {
    size_t bucket;
    std::shared_ptr<StagedView> chunk;
    Work reduction;
    std::optional<Work> gathering;
  };

  bool belongs_elsewhere(const at::Tensor& leaf) const override {
    return FlatParams::is_owned(leaf);
  }
  bool accepts_in_place(size_t param) const override;
  Slot open(size_t param) override;
  void complete(size_t param) override;
  int ranks() const override { return group_.size(); }
  void expect_collectives(size_t count) override;
  size_t ready() const override;
  void launch_first(size_t count) override;

  void measure_pass(size_t param);
  const at::Tensor& full(size_t bucket);
  void allocate_full(size_t bucket, const at::TensorOptions& options);
  void choose_order(const torch_ext::BackwardPass& pass);
  void reopen(size_t bucket);
  void launch(size_t bucket);
  void wait_until(size_t in_flight);
  void wait_all();
  void require_no_stray_gradient() const;
  void run(torch_ext::BackwardPass& pass, torch_ext::BackwardPass::Factors factors,
           bool retain_graph);

  const FlatParams& flat_;
  ParamGatherer& gatherer_;
  OffloadAllocator& allocator_;
  Group group_;
  bool transient_;  // whole buckets come and go
  bool overlap_;
  bool in_place_;
  std::optional<at::ScalarType> wire_;
  std::optional<at::ScalarType> accumulation_;
  device::StreamFence fence_;  // autograd runs each node on the stream of its forward

  std::vector<BucketState> states_;
  at::Tensor squares_;         // [replicated or split, bucket]
  std::vector<bool> written_;  // by weight: its part of `full` holds values
  std::vector<bool> used_;
  at::Tensor spread_;  // undefined without AdaScale
  int64_t count_ = 1;
  /// To be measured: this pass's gradients, and whether each lies apart from the earlier passes'
  /// sum.
  std::map<size_t, std::pair<at::Tensor, bool>> unmeasured_;
  std::vector<size_t> order_;
  bool order_chosen_ = false;
  bool reducing_ = false;
  size_t launched_ = 0;
  size_t collectives_left_ = 0;
  std::deque<PendingReduce> pending_;
  std::deque<std::shared_ptr<StagedView>> returning_;
};

}  // namespace deepshard::zero
