#pragma once

#include <deepshard/zero/params/flat_params.h>

#include <deque>

namespace deepshard::zero {

/// Owns the memory of the gradients, and runs the collectives that reduce it.
///
/// Stages 0 and 1 keep full buckets, and reduce them in place. Later stages keep only this rank's
/// chunks: a full bucket is transient, and exists from its first gradient until it has been
/// reduced. With hybrid sharding, that sums a chunk within the shard group, and the replicas add up
/// their chunks only at the end of a step.
class GradBuckets {
 public:
  /// `allocator` provides the chunks of stages 2 and 3.
  GradBuckets(const FlatParams& params, const Config& config, storage::OffloadAllocator& allocator);

  bool is_transient() const { return transient_; }
  /// Makes room for a bucket that was frozen.
  void unfreeze(size_t bucket);

  /// Whether a kernel may write a gradient of the parameter's own type straight into its bucket.
  bool accepts_in_place(size_t param) const;
  /// Returns the parameter's part of its full bucket, and whether that part holds nothing yet.
  std::pair<at::Tensor, bool> open(size_t param);

  /// Collective. Starts to reduce these buckets in one call. Unless the pass is the step's `last`,
  /// the sum over the replicas is left for later.
  void launch(std::span<const size_t> buckets, bool last);
  /// Collective. Starts whatever the bucket's sum over all ranks still lacks.
  void complete(size_t bucket);
  bool is_reduced(size_t bucket) const { return states_[bucket].reduced; }
  /// Prepares a reduced bucket that is not transient for a further pass.
  void reopen(size_t bucket);
  void wait_all();
  void clear();

  // The remaining functions require that all buckets have been reduced.

  /// Returns the gradients of the bucket's `owned` range.
  storage::OffloadedTensor owned(size_t bucket) const;
  /// Returns this rank's share of two sums of squared gradients: that of the replicated parameters,
  /// and that of the tensor-parallel shards. They are doubles on the device.
  at::Tensor squares() const { return squares_.sum(1); }
  /// Collective over the stages that have the tied parameter. Adds up their gradients.
  void sum_tied(size_t param);
  /// Collective. Gives the replicated parameters the gradients of the group's rank 0. Returns the
  /// sum of the squares of this rank's changes.
  at::Tensor align_replicas(const Group& tensor_group) const;

 private:
  struct BucketState {
    at::Tensor full;
    device::MemoryTracker::TrackedBytes tracked;  ///< for `full`
    storage::OffloadedTensor chunk;
    bool reduced = false;
    bool has_replicas = false;  ///< the chunk includes the other replicas' gradients
  };
  struct PendingReduce {
    std::vector<size_t> buckets;
    CollectiveOptions call;
    std::vector<std::shared_ptr<storage::StagedView>> chunks{};
    std::vector<Work> works{};  ///< each follows the one before
  };

  const at::Tensor& full(size_t bucket);
  void allocate_full(size_t bucket, const at::TensorOptions& options);
  PendingReduce describe(std::span<const size_t> buckets) const;
  at::Tensor squares_of(size_t bucket) const;
  const ZeroGroups& ranks_of(size_t bucket) const { return flat_.buckets()[bucket].ranks; }
  bool keeps_sum(size_t bucket) const;
  void sum_replicas(PendingReduce& pending);
  void enqueue(PendingReduce pending);
  void wait_until(size_t in_flight);

  const FlatParams& flat_;
  storage::OffloadAllocator& allocator_;
  bool transient_;
  bool overlap_;
  bool in_place_;
  std::optional<at::ScalarType> comm_dtype_;
  std::optional<at::ScalarType> accumulation_;
  std::vector<BucketState> states_;
  at::Tensor squares_;         // [replicated or sharded, bucket]
  std::vector<bool> written_;  // by parameter: its part of `full` holds values
  std::deque<PendingReduce> pending_;
  std::deque<std::shared_ptr<storage::StagedView>> writing_back_;
};

}  // namespace deepshard::zero
