#pragma once

#include <deepshard/activation/store/checkpointed_input.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/versions.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <span>
#include <unordered_map>

namespace deepshard::activation {

struct Input {
  at::Tensor tensor;    ///< may be undefined
  bool weight = false;  ///< someone else keeps it anyway
  bool fixed = false;   ///< a copy of its elements would not do
};

/// Returns the tensors of a region's inputs.
using Fetch = std::function<std::vector<at::Tensor>()>;

Fetch keep_in_place(std::vector<Input> inputs);

/// Holds an engine's kept inputs as its config says: partitioned, in an arena, offloaded. Regions
/// share it, and may outlive the engine.
class ActivationStore : public std::enable_shared_from_this<ActivationStore> {
 public:
  /// `sharers` are the ranks to partition among, as a group that nothing else uses.
  ActivationStore(ActivationConfig config, at::Device where, Group sharers);

  const ActivationConfig& config() const { return config_; }
  at::Device device() const { return device_; }

  /// Collective among the sharers, and so is the function that it returns.
  /// Without `may_offload`, the inputs stay on the device.
  Fetch keep(std::span<const Input> inputs, bool may_offload = true);
  /// Instead of that, for a region that keeps its activations.
  void pass_over();
  /// How much of these inputs the store would not leave where it is.
  int64_t movable_bytes(std::span<const Input> inputs) const;
  bool offloads() const { return tier_->tier() != MemoryTier::device; }
  device::MemoryTracker::TrackedBytes track_matmul_output(const at::Tensor& product) const;

  /// Later regions share no input with earlier ones, whose memory may have been refilled.
  void end_forward();
  /// Between passes: ends all copies, and makes a grown arena one allocation.
  void settle();

  void count_recompute(std::chrono::duration<double> time) { recompute_seconds_ += time.count(); }
  /// Of all replays so far.
  double recompute_seconds() const { return recompute_seconds_; }

  void log(std::string line);
  /// The lines since the last call. The store has no log of its own, as it may outlive the engine.
  std::vector<std::string> take_lines();
  MemoryReport memory_report() const;

 private:
  using Inputs = std::vector<std::shared_ptr<CheckpointedInput>>;
  struct Batch;
  struct Candidate;
  struct Recent {
    torch_ext::Location location;
    torch_ext::VersionStamp stamp;
    std::weak_ptr<CheckpointedInput> input;
  };

  /// What the comparisons of one of a pass's inputs have shown so far.
  struct Record {
    int alike = 0;
    bool unlike = false;
  };

  bool can_move(const Input& input) const;
  bool copies_to(const OffloadTier& tier) const;
  Candidate examine(const Input& input, const OffloadTier& tier) const;
  void choose_partitions(std::span<Candidate> candidates);
  int64_t vouch_for(const Candidate& candidate, const Record& record) const;
  void plan_arena(std::span<const Candidate> candidates);
  std::shared_ptr<CheckpointedInput> admit(const Candidate& candidate, OffloadTier& tier);
  std::vector<at::Tensor> fetch(const Batch& batch);
  void finish_writes();
  void keep_loaded(const Inputs& wanted);
  void warn_of_growth(std::string_view cause);
  std::shared_ptr<CheckpointedInput> find_recent(const at::Tensor& tensor) const;

  ActivationConfig config_;
  at::Device device_;
  Group sharers_;
  device::MemoryTracker tracker_;
  std::vector<std::string> lines_;
  mutable std::recursive_mutex mutex_;
  std::unique_ptr<OffloadTier> tier_;
  std::unique_ptr<OffloadTier> device_tier_;  // for slices that may not be offloaded

  std::unordered_multimap<torch_ext::StorageId, Recent> recent_;
  std::weak_ptr<Batch> newest_;
  std::shared_ptr<bool> live_batches_ = std::make_shared<bool>();  // each holds a copy
  std::vector<std::weak_ptr<CheckpointedInput>> writing_;
  std::vector<std::weak_ptr<CheckpointedInput>> loaded_;
  std::map<uint64_t, Record> records_;
  int64_t regions_in_pass_ = 0;
  int64_t partitioned_ = 0;
  std::atomic<double> recompute_seconds_ = 0;
  bool settled_ = false;
  bool warned_ = false;
};

}  // namespace deepshard::activation
