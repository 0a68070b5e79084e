#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/placement.h>
#include <deepshard/storage/offload/allocator.h>
#include <deepshard/zero/params/layout.h>

#include <string>
#include <vector>

namespace deepshard::zero {

/// The ownership record of one weight, however many names it has.
struct Param {
  std::vector<std::string> names;
  size_t bucket = 0;
  Range range{};
  /// What the weight should be. It has a storage of its own, which is a window on the bucket.
  at::Tensor place{};

  const std::string& name() const { return names.front(); }
  /// The weight's part of a tensor with the bucket's layout.
  at::Tensor view_of(const at::Tensor& flat) const {
    return flat.as_strided(place.sizes(), place.strides(), flat.storage_offset() + range.begin);
  }
};

struct Bucket {
  BucketLayout layout;
  Range owned;                ///< what this rank updates
  at::TensorOptions options;  ///< of the weights
  Placement placement;        ///< of all its parameters; a tied one has a bucket to itself
  /// Stage 3: its one weight is whole only while it is used.
  bool gathered;
  /// Its one weight has been frozen from the start, so it has no gradient and no optimizer state.
  /// Unless it is gathered, it has no memory here either.
  bool frozen;

  /// All of it. A gathered one has this only if the ranks share memory.
  at::Tensor full{};
  device::MemoryTracker::TrackedBytes tracked{};
  storage::OffloadedTensor shard{};   ///< `owned`
  storage::OffloadedTensor master{};  ///< `owned` in fp32, if the weights are narrower
};

}  // namespace deepshard::zero
