#include <deepshard/comm/mesh.h>
#include <deepshard/common/fail.h>

namespace deepshard {

std::string_view name_of(MeshAxis axis) {
  constexpr std::array<std::string_view, kMeshAxes.size()> kNames{"data", "tensor", "pipeline"};
  return kNames[static_cast<size_t>(axis)];
}

Mesh::Mesh(const Group& world, MeshShape shape, const GroupOptions& options) {
  if (shape.tensor < 1 || shape.pipeline < 1 || world.size() % shape.pipeline != 0 ||
      world.size() / shape.pipeline % shape.tensor != 0) {
    fail("{} ranks cannot be divided into {} pipeline stages of {} tensor-parallel ranks",
         world.size(), shape.pipeline, shape.tensor);
  }
  world_ = world.split(0, options);
  const auto group_of = [&](int length, int color) {
    if (length == 1) return Group();
    return length == world.size() ? world_ : world_.split(color, options);
  };
  const int stage_size = world.size() / shape.pipeline;
  const int rank = world.rank();
  // The innermost axis, along which ranks are neighbours, comes first. A group's color is its first
  // rank.
  int stride = 1;
  for (const auto& [axis, length] : {std::pair(MeshAxis::tensor, shape.tensor),
                                     std::pair(MeshAxis::data, stage_size / shape.tensor),
                                     std::pair(MeshAxis::pipeline, shape.pipeline)}) {
    axes_[static_cast<size_t>(axis)] = group_of(length, rank - rank / stride % length * stride);
    stride *= length;
  }
  stage_ = data().size() == stage_size     ? data()
           : tensor().size() == stage_size ? tensor()
                                           : group_of(stage_size, rank / stage_size);

  using enum comm::Samples;
  for (const Group* group : {&world_, &stage_})
    group->set_samples(data().size() > 1 ? mixed : same);
  // The axes come last, because the world or the stage may be the same group as one of them.
  for (const MeshAxis axis : kMeshAxes)
    (*this)[axis].set_samples(axis == MeshAxis::data ? different : same);
  if (world_.size() > 1) assumed_samples_ = Group::assume_samples(comm::samples_of(world_));
}

void Mesh::check() const {
  world_.check();
  stage_.check();
  for (const Group& group : axes_) group.check();
}

}  // namespace deepshard
