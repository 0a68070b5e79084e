#pragma once

#include <deepshard/comm/mesh.h>

#include <optional>

namespace deepshard {

/// Where the copies and shards of a parameter or buffer lie on the mesh, before ZeRO divides it
/// over the data axis.
struct Placement {
  /// Along this axis, the ranks hold different shards. Without one, the tensor is replicated.
  std::optional<MeshAxis> shard_axis{};
  /// If several pipeline stages have the tensor, one rank of each. Otherwise null.
  const Group* tied_group = nullptr;

  bool is_sharded() const { return shard_axis.has_value(); }
  /// The ranks that hold its shards, or this rank alone.
  Group shard_group(const Mesh& mesh) const { return shard_axis ? mesh[*shard_axis] : Group(); }
};

}  // namespace deepshard
