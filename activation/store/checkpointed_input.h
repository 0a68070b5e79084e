#pragma once

#include <deepshard/activation/store/tensor_packer.h>
#include <deepshard/comm/group.h>
#include <deepshard/device/memory/tracker.h>
#include <deepshard/storage/offload/pool.h>

namespace deepshard::activation {

/// Holds one tensor that regions need for their recomputation. It must not outlive its OffloadPool.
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

  /// Returns the most bytes that one rank keeps of a partitioned input of that size.
  static int64_t slice_size(int64_t bytes, int ranks) { return (bytes + ranks - 1) / ranks; }

  /// Returns the input's serial number if it is partitioned, and otherwise 0.
  int64_t partition_serial() const;

  /// Waits for the copy, and releases the original.
  void finish_writing();
  /// Starts to load the tensor back. It is collective if the input is partitioned.
  void prefetch();
  /// Waits for the tensor, and returns it. `prefetch` must have been called.
  at::Tensor get();
  /// Releases what `prefetch` has loaded.
  void unload();

 private:
  struct Copy {
    TensorPacker packing;
    Destination where;
    at::Device device;
    int64_t size;
    storage::OffloadedTensor block;
  };

  static at::Tensor local_slice(const Copy& copy, const at::Tensor& bytes);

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
