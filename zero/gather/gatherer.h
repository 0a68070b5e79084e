#pragma once

#include <deepshard/device/streams.h>
#include <deepshard/zero/gather/gathered_params.h>
#include <deepshard/zero/gather/updated_params.h>
#include <deepshard/zero/params/flat_params.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <set>

namespace deepshard::zero {

/// Gives access to the gradient buckets of one backward pass, in the order in which all ranks
/// reduce them.
class Reductions {
 public:
  virtual ~Reductions() = default;
  /// Returns how many buckets, counted from the first, are complete on this rank.
  virtual size_t ready() const = 0;
  virtual void launch_first(size_t count) = 0;
};

/// Gathers stage 3's parameters while they are used. Ranks that share memory simply read it. Others
/// all-gather, which is collective; a rank that needs a different parameter than the rest fails at
/// once, unless the ranks negotiate.
///
/// Negotiation: with leaf modules or recurrent layers, the ranks use parameters differently. A rank
/// that lacks one then tells the others, and all gather what any of them lacks. They hold that
/// until the next such exchange. Gradients are reduced only at exchanges, so all ranks still make
/// the same collective calls in the same order.
class ParamGatherer {
 public:
  ParamGatherer(const FlatParams& params, ZeroConfig config, device::MemoryTracker tracker);
  ~ParamGatherer();
  ParamGatherer(const ParamGatherer&) = delete;
  ParamGatherer& operator=(const ParamGatherer&) = delete;

  /// These two are called before and after an operator that reads the buckets.
  void acquire(std::span<const size_t> buckets);
  void release(std::span<const size_t> buckets);

  /// Collective. Starts to gather these buckets, which stages 1 and 2 have updated. Until
  /// `finish_updates`, their parameters can be read only as stage 3's can.
  void start_updates(std::span<const size_t> buckets);
  void finish_updates();

  bool is_writable(size_t bucket) const {
    return !flat_.buckets()[bucket].gathered || gathered_.is_writable(bucket);
  }
  /// Collective. Runs an operator that writes to the bucket. Throws Error unless its parameter is
  /// frozen.
  void edit(size_t bucket, const std::function<void()>& work);
  /// Sets a function that `edit` calls first.
  void before_edits(std::function<void()> prepare) { before_edit_ = std::move(prepare); }
  /// Returns whether, since the last call, `edit` has written to the bucket or `with_full` has
  /// changed its 16-bit values.
  bool take_changed(size_t bucket) { return changed_.erase(bucket) > 0; }

  /// Turns negotiation on permanently. All ranks must call this at the same operator.
  void start_negotiating() { negotiates_ = is_collective_; }
  bool negotiates() const { return negotiates_; }
  /// Makes the buckets of each module be gathered together, and turns negotiation on.
  void set_leaf_modules(const std::vector<std::vector<size_t>>& modules);
  /// Sets the reductions to launch at the exchanges of one backward pass. It is reset to null
  /// afterwards.
  void set_reductions(Reductions* reductions) { reductions_ = reductions; }
  /// At the end of a pass that has negotiated, helps the other ranks until theirs have ended too.
  void finish_pass();

  /// Joins the other ranks' exchanges until all have reached the same collective of the model.
  /// `ranks` is the size of that collective's group.
  void negotiate_until_all_arrive(int ranks);

  /// A pass with `transient` set has no backward, and does not count as part of the usual order.
  void begin_pass(bool transient);
  /// Leaves no parameter readable, though some may stay gathered for the next pass.
  void end_pass();
  /// Releases all gathered parameters. It is called after a backward pass, and before shards
  /// change.
  void end_cycle();

  /// Collective. Runs `work` with these buckets gathered, private and writable. With `keep_edits`,
  /// they are then written back to the shards, and it is an error if they differ between ranks.
  void with_full(std::span<const size_t> buckets, bool keep_edits,
                 const std::function<void()>& work);

  /// Does `with_full` for as long as it lives. Edits are kept only by a call of `write_back`.
  class FullScope {
   public:
    FullScope(ParamGatherer& gatherer, std::span<const size_t> buckets, bool keep_edits);
    ~FullScope();
    FullScope(const FullScope&) = delete;
    FullScope& operator=(const FullScope&) = delete;

    void write_back();

   private:
    struct Opened {
      size_t bucket;
      at::Tensor full;
      at::Tensor fingerprint{};  // if FrozenParams asks for its changes
    };

    FullScope(ParamGatherer& gatherer, bool keep_edits);

    ParamGatherer& gatherer_;
    bool keep_edits_;
    std::vector<Opened> opened_;
  };

  /// Whether a pass needs all ranks.
  bool is_collective() const { return is_collective_; }
  bool has_open_scope() const { return scopes_ > 0; }

 private:
  bool negotiate(std::span<const size_t> lacking);
  void hold_only(const std::set<size_t>& buckets);

  const FlatParams& flat_;
  GatheredParams gathered_;
  UpdatedParams updated_{flat_};
  bool has_updates_ = false;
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
