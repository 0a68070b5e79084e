#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/common/api.h>

namespace deepshard {

struct MeshShape {
  int tensor = 1;
  int pipeline = 1;
};

/// The ranks as a pipeline x data x tensor grid. Tensor-parallel ranks, which talk most, are
/// neighbours, and so most likely share a host.
class DEEPSHARD_API Mesh {
 public:
  /// Collective. Throws Error if the shape does not divide the world.
  Mesh(const Group& world, MeshShape shape, const GroupOptions& options);

  /// All the other groups are split from this one.
  const Group& world() const { return world_; }
  /// The ranks that hold the same part of the model as this one, and see different samples.
  const Group& data() const { return data_; }
  /// The ranks that split layers between them, and see the same samples.
  const Group& tensor() const { return tensor_; }
  /// One rank of each stage, in their order. They see the same samples.
  const Group& pipeline() const { return pipeline_; }

  /// The ranks of this rank's stage: all its data and tensor groups.
  const Group& stage() const { return stage_; }

  /// Group::check, for each.
  void check() const;

 private:
  Group world_;
  Group data_;
  Group tensor_;
  Group pipeline_;
  Group stage_;
  std::shared_ptr<const void> assumed_samples_;
};

}  // namespace deepshard
