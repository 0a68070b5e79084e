#pragma once

#include <deepshard/activation/store/tensor_packer.h>
#include <deepshard/comm/group.h>
#include <deepshard/device/memory/tracker.h>
#include <deepshard/storage/offload/pool.h>

namespace deepshard::activation {

/// One tensor that regions need for their replays. It must not outlive its shelf.
class CheckpointedInput {
 public:
  /// Keeps the tensor itself.
  CheckpointedInput(at::Tensor tensor, device::MemoryTracker::TrackedBytes tracked);

  struct Destination {
    storage::OffloadPool& pool;
    device::MemoryTracker tracker;
    Group sharers;   ///< the ranks that keep a slice each
    int64_t serial;  ///< the same on all of them
  };
  /// Starts to copy this rank's slice of `bytes`, which `packing` has made.
  CheckpointedInput(TensorPacker packing, const at::Tensor& bytes, Destination destination);

  /// What a rank keeps of so many bytes, at most.
  static int64_t slice_size(int64_t bytes, int ranks) { return (bytes + ranks - 1) / ranks; }

  /// Nonzero if it is partitioned.
  int64_t partition_serial() const;

  /// Waits for the copy, and lets go of the original.
  void finish_writing();
  /// Starts to bring the tensor back. Collective, if it is partitioned.
  void prefetch();
  /// After `prefetch`.
  at::Tensor get();
  /// Lets go of what `prefetch` brought back.
  void unload();

 private:
  struct Copy {
    TensorPacker packing;
    Destination where;
    at::Device device;
    int64_t size;
    storage::OffloadedTensor block;
  };

  static at::Tensor own_slice(const Copy& copy, const at::Tensor& bytes);

  at::Tensor original_;
  device::MemoryTracker::TrackedBytes tracked_;
  std::optional<Copy> copy_;

  at::Tensor source_;  // while it is being written
  std::shared_ptr<storage::Transfer> writing_;
  at::Tensor loaded_;
  std::shared_ptr<storage::Transfer> reading_;
  std::optional<Work> gathering_;
};

}  // namespace deepshard::activation
