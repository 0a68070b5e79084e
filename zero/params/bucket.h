#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/model_view/placement.h>
#include <deepshard/model_view/shard_spec.h>
#include <deepshard/storage/offload/allocator.h>
#include <deepshard/zero/params/layout.h>

#include <string>
#include <vector>

namespace deepshard::zero {

/// Records where one parameter is stored, however many names it has.
struct Param {
  std::vector<std::string> names;
  size_t bucket = 0;
  Range range{};
  /// The model's tensor should alias this one. It has a storage of its own, which points into the
  /// bucket.
  at::Tensor place{};
  /// Where that storage ends in the bucket. It reaches past `range` only for the first parameter of
  /// a RecurrentBlock.
  int64_t storage_end = 0;
  ShardSpec shard{};  ///< if its placement is sharded

  const std::string& name() const { return names.front(); }
  /// Returns the parameter's part of a tensor that has the bucket's layout.
  at::Tensor view_of(const at::Tensor& flat) const {
    return flat.as_strided(place.sizes(), place.strides(), flat.storage_offset() + range.begin);
  }
};

/// Holds parameters in one flat buffer, which is sharded and communicated as a unit.
struct Bucket {
  BucketLayout layout;
  Range owned;  ///< what this rank updates
  /// This rank's part of `owned` if no two data-parallel ranks may count or write the same element.
  Range unique;
  at::TensorOptions options;  ///< of the parameters
  Placement placement;        ///< of all its parameters; a tied one has a bucket to itself
  /// Whether stage 3 gathers the bucket's single parameter only while it is used.
  bool gathered;
  /// Whether the bucket's single parameter has been frozen from the start, so that it has no
  /// gradient and no optimizer state. Unless it is gathered, it has no memory here either.
  bool frozen;
  ZeroGroups ranks;  ///< that hold this bucket too
  bool uses_muon;    ///< for all its parameters
  /// On a GPU, the gathered buckets of one layer share their collectives. Others have no layer.
  std::optional<std::string> layer{};

  /// Holds the full bucket. A gathered bucket has this only if the ranks share memory.
  at::Tensor full{};
  device::MemoryTracker::TrackedBytes tracked{};
  storage::OffloadedTensor shard{};   ///< the `owned` range
  storage::OffloadedTensor master{};  ///< `owned` in fp32, for 16-bit parameters
};

}  // namespace deepshard::zero
