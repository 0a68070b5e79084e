#pragma once

#include <deepshard/device/streams.h>
#include <deepshard/zero/flat_weights.h>
#include <deepshard/zero/use_order.h>

#include <algorithm>
#include <functional>
#include <mutex>
#include <set>

namespace deepshard::zero {

/// Makes stage 3's weights whole while they are used. Ranks that share memory just look at it.
/// Others gather, which is collective; a rank that needs another weight than the rest fails at
/// once.
class Gatherer {
 public:
  Gatherer(const FlatWeights& weights, ZeroConfig config, device::Ledger ledger);
  ~Gatherer();
  Gatherer(const Gatherer&) = delete;
  Gatherer& operator=(const Gatherer&) = delete;

  /// Around an operator. Throws Error if it would write to the weight.
  void acquire(size_t bucket, bool written);
  void release(size_t bucket);

  /// A pass with `transient` set has no backward, and does not count as part of the usual order.
  void begin_pass(bool transient);
  /// Leaves no weight readable, though some may stay gathered for the next pass.
  void end_pass();
  /// After a backward, or before shards change: lets go of everything.
  void end_cycle();

  /// Collective. Runs `work` with these buckets whole, private and writable. With `keep_edits`,
  /// they then go back to the shards, and it is an error if they differ between ranks.
  void with_whole(std::span<const size_t> buckets, bool keep_edits,
                  const std::function<void()>& work);
  /// Whether a pass needs all ranks.
  bool is_collective() const {
    return flat_.sharded() && !flat_.shares_memory() &&
           std::ranges::any_of(flat_.buckets(), &Bucket::gathered);
  }
  bool has_open_scope() const { return scopes_ > 0; }

 private:
  struct Slot {
    at::Tensor whole;
    device::Ledger::Claim claim;
    std::shared_ptr<Loan> shard;
    std::optional<Work> work;
    int users = 0;
    bool attached = false;
    bool writable = false;
  };

  const Weight& weight_in(size_t bucket) const;
  int64_t size_of(size_t bucket) const { return flat_.buckets()[bucket].layout.size; }
  void start(size_t bucket, bool background);
  void prefetch();
  bool make_room(int64_t elements, int64_t distance);
  void await(size_t bucket);
  void attach(size_t bucket, const at::Tensor& whole);
  void detach(size_t bucket);
  void drop(size_t bucket);

  const FlatWeights& flat_;
  ZeroConfig config_;
  device::Ledger ledger_;
  device::Relay relay_;
  UseOrder order_;
  std::vector<Slot> slots_;   // by bucket
  std::set<size_t> started_;  // buckets that are whole, or on their way
  int64_t live_ = 0;          // their elements
  int scopes_ = 0;
  std::optional<UseOrder::Position> before_pass_;
  std::recursive_mutex mutex_;
};

}  // namespace deepshard::zero
