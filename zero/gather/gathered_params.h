#pragma once

#include <deepshard/device/streams.h>
#include <deepshard/zero/gather/prefetch_trace.h>
#include <deepshard/zero/params/flat_params.h>

#include <set>

namespace deepshard::zero {

/// Holds this rank's full copies of stage 3's parameters. It prefetches and releases them by the
/// config's prefetch size, live limit and reuse distance. The caller does the locking.
class GatheredParams {
 public:
  GatheredParams(const FlatParams& params, ZeroConfig config, device::MemoryTracker tracker);

  /// Collective. Gathers the bucket's parameter, which can then be read until `unpin`.
  void pin(size_t bucket);
  void unpin(size_t bucket);

  /// Collective. Gathers a copy that is private to this rank, and that operators may write to.
  const at::Tensor& open_writable(size_t bucket);
  void close_writable(size_t bucket);
  bool is_writable(size_t bucket) const { return slots_[bucket].writable; }

  // These three are described at ParamGatherer.
  void begin_pass(bool transient);
  void end_pass();
  void end_cycle();

  /// Returns the parameter of a gathered bucket, which has only one.
  const Param& param_in(size_t bucket) const;

 private:
  struct Slot {
    at::Tensor full;
    device::MemoryTracker::TrackedBytes tracked;
    std::shared_ptr<storage::StagedView> shard;
    std::optional<Work> work;
    int users = 0;
    bool attached = false;
    bool writable = false;
  };

  int64_t size_of(size_t bucket) const { return flat_.buckets()[bucket].layout.size; }
  /// The buckets that one all-gather fetches.
  struct Fetch {
    std::vector<size_t> buckets;
    int64_t elements;
    int64_t reach = 0;  ///< the elements that are used between the first bucket and the last
  };

  bool are_in_one_layer(size_t a, size_t b) const;
  Fetch coalesce(size_t first, std::span<const size_t> following) const;
  void start(const std::vector<size_t>& buckets, bool background);
  void prefetch(size_t in_use);
  bool make_room(int64_t elements, int64_t distance);
  void await(size_t bucket);
  void attach(size_t bucket, const at::Tensor& full);
  void detach(size_t bucket);
  void drop(size_t bucket);

  const FlatParams& flat_;
  ZeroConfig config_;
  device::MemoryTracker tracker_;
  device::StreamFence fence_;
  PrefetchTrace order_;
  std::vector<Slot> slots_;   // by bucket
  std::set<size_t> started_;  // the buckets that are gathered, or being gathered
  int64_t live_ = 0;          // their elements
  std::optional<PrefetchTrace::Position> before_pass_;
};

}  // namespace deepshard::zero
