#pragma once

#include <deepshard/activation/store/checkpoint_log.h>
#include <deepshard/activation/store/checkpointed_input.h>
#include <deepshard/activation/store/partitioner.h>
#include <deepshard/torch_ext/identity.h>
#include <deepshard/torch_ext/versions.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <span>
#include <unordered_map>

namespace deepshard::activation {

/// Returns the tensors of a region's inputs.
using Fetch = std::function<std::vector<at::Tensor>()>;

/// Holds the inputs where they are, without a store.
Fetch keep_in_place(std::vector<Input> inputs);

/// Holds an engine's checkpointed inputs as its config says: partitioned, in an arena or offloaded.
/// Regions share the store, and may outlive the engine.
class ActivationStore : public std::enable_shared_from_this<ActivationStore> {
 public:
  /// `sharers` are the ranks to partition among, as a group that nothing else uses.
  ActivationStore(ActivationConfig config, at::Device where, Group sharers);

  const ActivationConfig& config() const { return config_; }
  at::Device device() const { return device_; }

  /// Stores a region's inputs. This call and the function that it returns are both collective among
  /// the sharers. Without `may_offload`, the inputs stay on the device.
  Fetch keep(std::span<const Input> inputs, bool may_offload = true);
  /// Replaces `keep` for a region that keeps its activations.
  void skip_region();
  /// Returns how many bytes of these inputs the store would move from where they are.
  int64_t movable_bytes(std::span<const Input> inputs) const;
  bool offloads() const { return pool_->tier() != MemoryTier::device; }
  device::MemoryTracker::TrackedBytes track_matmul_output(const at::Tensor& output) const;

  /// Ends a forward pass. Later regions share no input with earlier ones, whose memory may have
  /// been refilled.
  void end_forward();
  /// Finishes all copies, and merges an arena that has grown into one allocation. It is called
  /// between passes.
  void finish_transfers();

  CheckpointLog& log() { return log_; }
  MemoryReport memory_report() const;

 private:
  using Inputs = std::vector<std::shared_ptr<CheckpointedInput>>;
  struct Batch;
  struct Recent {
    torch_ext::Location location;
    torch_ext::VersionStamp stamp;
    std::weak_ptr<CheckpointedInput> input;
  };

  bool can_move(const Input& input) const;
  bool copies_to(const storage::OffloadPool& pool) const;
  Candidate examine(const Input& input, const storage::OffloadPool& pool) const;
  void plan_arena(std::span<const Candidate> candidates);
  std::shared_ptr<CheckpointedInput> admit(const Candidate& candidate, storage::OffloadPool& pool);
  std::vector<at::Tensor> fetch(const Batch& batch);
  void finish_writes();
  void keep_loaded(const Inputs& wanted);
  void warn_of_growth(std::string_view cause);
  std::shared_ptr<CheckpointedInput> find_recent(const at::Tensor& tensor) const;

  ActivationConfig config_;
  at::Device device_;
  Group sharers_;
  device::MemoryTracker tracker_;
  CheckpointLog log_;
  mutable std::recursive_mutex mutex_;
  std::unique_ptr<storage::OffloadPool> pool_;
  storage::OffloadPool device_pool_;  // for slices that may not be offloaded
  Partitioner partitioner_;

  std::unordered_multimap<torch_ext::StorageId, Recent> recent_;
  std::weak_ptr<Batch> newest_;
  std::shared_ptr<bool> live_batches_ = std::make_shared<bool>();  // each holds a copy
  std::vector<std::weak_ptr<CheckpointedInput>> writing_;
  std::vector<std::weak_ptr<CheckpointedInput>> loaded_;
  int64_t partitioned_ = 0;
  bool settled_ = false;
  bool warned_ = false;
};

}  // namespace deepshard::activation
