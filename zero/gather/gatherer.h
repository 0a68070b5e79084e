#pragma once

#include <deepshard/device/streams.h>
#include <deepshard/zero/gather/gathered_params.h>
#include <deepshard/zero/params/flat_params.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <set>

namespace deepshard::zero {

/// The gradient buckets of one backward pass, in the order in which all ranks reduce them.
class Reductions {
 public:
  virtual ~Reductions() = default;
  /// How many of the first are complete on this rank.
  virtual size_t ready() const = 0;
  virtual void launch_first(size_t count) = 0;
};

/// Makes stage 3's weights whole while they are used. Ranks that share memory just look at it.
/// Others gather, which is collective; a rank that needs another weight than the rest fails at
/// once, unless the ranks negotiate.
///
/// Negotiation: with leaf modules or recurrent layers, the ranks use weights differently. A rank
/// that lacks one then tells the others, and all gather what any of them lacks. They hold that
/// until the next such exchange. Gradients are reduced only at exchanges, so all ranks still make
/// the same collective calls in the same order.
class ParamGatherer {
 public:
  ParamGatherer(const FlatParams& params, ZeroConfig config, device::MemoryTracker tracker);
  ~ParamGatherer();
  ParamGatherer(const ParamGatherer&) = delete;
  ParamGatherer& operator=(const ParamGatherer&) = delete;

  /// Around an operator that reads these buckets.
  void acquire(std::span<const size_t> buckets);
  void release(std::span<const size_t> buckets);

  bool is_writable(size_t bucket) const { return gathered_.is_writable(bucket); }
  /// Collective. Runs an operator that writes to the bucket. Throws Error unless its weight is
  /// frozen.
  void edit(size_t bucket, const std::function<void()>& work);
  /// `edit` first calls this.
  void before_edits(std::function<void()> prepare) { before_edit_ = std::move(prepare); }
  /// Whether `edit` has written to it since the last call, or `with_full` has changed its 16-bit
  /// values.
  bool take_changed(size_t bucket) { return changed_.erase(bucket) > 0; }

  /// All ranks must start at the same operator. It lasts for good.
  void start_negotiating() { negotiates_ = is_collective_; }
  bool negotiates() const { return negotiates_; }
  /// Starts that too. The buckets of each module are gathered together.
  void set_leaf_modules(const std::vector<std::vector<size_t>>& modules);
  /// For one backward pass; null after it.
  void pace(Reductions* reductions) { reductions_ = reductions; }
  /// At the end of a pass that has negotiated, helps the other ranks until theirs have ended too.
  void finish_pass();

  /// Likewise before a collective of the model's own among so many ranks, until all have reached
  /// it.
  void meet(int ranks);

  /// A pass with `transient` set has no backward, and does not count as part of the usual order.
  void begin_pass(bool transient);
  /// Leaves no weight readable, though some may stay gathered for the next pass.
  void end_pass();
  /// After a backward, or before shards change: lets go of everything.
  void end_cycle();

  /// Collective. Runs `work` with these buckets whole, private and writable. With `keep_edits`,
  /// they then go back to the shards, and it is an error if they differ between ranks.
  void with_full(std::span<const size_t> buckets, bool keep_edits,
                 const std::function<void()>& work);
  /// Whether a pass needs all ranks.
  bool is_collective() const { return is_collective_; }
  bool has_open_scope() const { return scopes_ > 0; }

 private:
  bool negotiate(std::span<const size_t> lacking);
  void hold_only(const std::set<size_t>& buckets);

  const FlatParams& flat_;
  GatheredParams gathered_;
  int scopes_ = 0;
  std::function<void()> before_edit_;
  std::set<size_t> changed_;

  bool is_collective_;
  bool negotiates_ = false;
  bool has_negotiated_ = false;                        // in this pass
  std::map<size_t, std::vector<size_t>> leaf_module_;  // by bucket: all those of its module
  std::set<size_t> held_;
  Reductions* reductions_ = nullptr;
  std::recursive_mutex mutex_;
};

}  // namespace deepshard::zero
