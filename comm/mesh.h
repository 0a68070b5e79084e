#pragma once

#include <deepshard/comm/group.h>

#include <array>
#include <string_view>

namespace deepshard {

/// An axis of the mesh. Along `data`, ranks see different samples. Along `sequence`, they hold
/// different tokens of the same samples. Along `tensor` and `pipeline`, they see the same samples
/// and hold different parts of the model. The `expert` axis takes no ranks of its own: it is cut
/// out of the data and sequence axes.
enum class MeshAxis { data, tensor, pipeline, sequence, expert };

/// The axes whose lengths multiply to the number of ranks.
inline constexpr std::array kMeshAxes{MeshAxis::data, MeshAxis::tensor, MeshAxis::pipeline,
                                      MeshAxis::sequence};

DEEPSHARD_API std::string_view name_of(MeshAxis axis);

/// The length of each axis. The data axis takes the ranks that are left.
struct MeshShape {
  int tensor = 1;
  int pipeline = 1;
  /// The length of the shard groups, into which hybrid sharding cuts the data axis. 0 is all of it.
  int shard = 0;
  int sequence = 1;
  int expert = 1;
};

/// The ranks that hold copies of a parameter, and that ZeRO therefore works with.
struct ZeroGroups {
  Group all;      ///< they add up their gradients
  Group shard;    ///< those among which the state is sharded; without hybrid sharding, `all`
  Group replica;  ///< those that hold the same shard as this one
};

/// Arranges the ranks as a pipeline x data x sequence x tensor grid, like PyTorch's DeviceMesh.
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
  /// Returns the ranks among which ZeRO shards the state. They are neighbours. Without hybrid
  /// sharding, this is `data_and_sequence()`.
  const Group& shard() const { return dense_.shard; }
  /// Returns the data-parallel ranks that hold the same shards as this one.
  const Group& replica() const { return dense_.replica; }
  /// Returns the ranks that split layers between them, and see the same samples.
  const Group& tensor() const { return (*this)[MeshAxis::tensor]; }
  /// Returns one rank of each pipeline stage, in the stages' order. They see the same samples.
  const Group& pipeline() const { return (*this)[MeshAxis::pipeline]; }
  /// Returns the ranks that split each sample's tokens between them.
  const Group& sequence() const { return (*this)[MeshAxis::sequence]; }
  /// Returns the ranks that divide each layer's experts between them.
  const Group& expert() const { return (*this)[MeshAxis::expert]; }
  /// Returns the ranks of the data and the sequence axis together. They see different tokens.
  const Group& data_and_sequence() const { return dense_.all; }
  /// Returns ZeRO's groups for the experts' parameters, or else for all the others.
  const ZeroGroups& zero_groups(bool of_experts) const { return of_experts ? experts_ : dense_; }
  /// Returns the ranks of this rank's pipeline stage.
  const Group& stage() const { return stage_; }

  /// Returns this mesh with tensor, sequence and expert groups of one rank. A factory builds the
  /// undivided model from it.
  Mesh undivided() const;

  /// Calls Group::check on each group.
  void check() const;

 private:
  Group world_;
  std::array<Group, kMeshAxes.size() + 1> axes_;
  Group stage_;
  ZeroGroups dense_;
  ZeroGroups experts_;
  std::shared_ptr<const void> assumed_samples_;
};

}  // namespace deepshard
