#pragma once

#include <deepshard/comm/mesh.h>

#include <optional>

namespace deepshard {

/// Describes where the replicas and shards of a parameter or buffer are on the mesh, before ZeRO
/// shards it over the data axis.
struct Placement {
  /// Along this axis, the ranks hold different shards. Without one, the tensor is replicated.
  std::optional<MeshAxis> shard_axis{};
  /// If several pipeline stages have the tensor, this group has one rank of each. Otherwise it is
  /// null.
  const Group* tied_group = nullptr;

  bool is_sharded() const { return shard_axis.has_value(); }
  bool is_tensor_parallel() const { return shard_axis == MeshAxis::tensor; }
  bool is_expert_parallel() const { return shard_axis == MeshAxis::expert; }
  const ZeroGroups& zero_groups(const Mesh& mesh) const {
    return mesh.zero_groups(is_expert_parallel());
  }
  /// Returns the ranks that hold the tensor's shards, or this rank alone.
  Group shard_group(const Mesh& mesh) const { return shard_axis ? mesh[*shard_axis] : Group(); }
};

}  // namespace deepshard
