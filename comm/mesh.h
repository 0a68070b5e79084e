#pragma once

#include <deepshard/comm/group.h>

#include <array>
#include <string_view>

namespace deepshard {

/// An axis of the mesh. Along `data`, ranks see different samples. Along the other axes, they see
/// the same samples and hold different parts of the model.
enum class MeshAxis { data, tensor, pipeline };
inline constexpr std::array kMeshAxes{MeshAxis::data, MeshAxis::tensor, MeshAxis::pipeline};
DEEPSHARD_API std::string_view name_of(MeshAxis axis);

/// The length of each axis. The data axis takes the ranks that are left.
struct MeshShape {
  int tensor = 1;
  int pipeline = 1;
  /// The length of the shard groups, into which hybrid sharding cuts the data axis. 0 is all of it.
  int shard = 0;
};

/// Arranges the ranks as a pipeline x data x tensor grid, like PyTorch's DeviceMesh.
/// Tensor-parallel ranks, which communicate most, are neighbours, and so are most likely to share a
/// host.
class DEEPSHARD_API Mesh {
 public:
  /// Collective. Throws Error if the shape does not divide the world.
  Mesh(const Group& world, MeshShape shape, const GroupOptions& options);

  /// Returns the group of all ranks, from which the other groups are split.
  const Group& world() const { return world_; }
  /// Returns the ranks that differ from this one only along that axis.
  const Group& operator[](MeshAxis axis) const { return axes_[static_cast<size_t>(axis)]; }

  /// Returns the ranks that hold the same part of the model as this one, and see different samples.
  const Group& data() const { return (*this)[MeshAxis::data]; }
  /// Returns the data-parallel ranks among which ZeRO shards the state. They are neighbours.
  /// Without hybrid sharding, this is `data()`.
  const Group& shard() const { return shard_; }
  /// Returns the data-parallel ranks that hold the same shards as this one.
  const Group& replica() const { return replica_; }
  /// Returns the ranks that split layers between them, and see the same samples.
  const Group& tensor() const { return (*this)[MeshAxis::tensor]; }
  /// Returns one rank of each pipeline stage, in the stages' order. They see the same samples.
  const Group& pipeline() const { return (*this)[MeshAxis::pipeline]; }
  /// Returns the ranks of this rank's pipeline stage: all its data and tensor groups.
  const Group& stage() const { return stage_; }

  /// Calls Group::check on each group.
  void check() const;

 private:
  Group world_;
  std::array<Group, kMeshAxes.size()> axes_;
  Group stage_;
  Group shard_;
  Group replica_;
  std::shared_ptr<const void> assumed_samples_;
};

}  // namespace deepshard
