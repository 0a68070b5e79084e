#include <deepshard/comm/mesh.h>
#include <deepshard/comm/monitor.h>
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
  const int stage_size = world.size() / shape.pipeline;
  const int data_size = stage_size / shape.tensor;
  const int shard_size = shape.shard == 0 ? data_size : shape.shard;
  if (shard_size < 1 || data_size % shard_size != 0)
    fail("{} data-parallel ranks cannot be divided into groups of {}", data_size, shard_size);
  world_ = world.split(0, options);
  if (comm::CollectiveMonitor* monitor = comm::monitor_of(world_))
    monitor->set_call_log(std::make_shared<comm::CallLog>());
  const auto group_of = [&](int stride, int length) {
    if (length == 1) return Group();
    return length == world.size() ? world_ : world_.split_strided(stride, length, options);
  };
  // The innermost axis, along which ranks are neighbours, comes first.
  int stride = 1;
  for (const auto& [axis, length] :
       {std::pair(MeshAxis::tensor, shape.tensor), std::pair(MeshAxis::data, data_size),
        std::pair(MeshAxis::pipeline, shape.pipeline)}) {
    axes_[static_cast<size_t>(axis)] = group_of(stride, length);
    stride *= length;
  }
  stage_ = data().size() == stage_size     ? data()
           : tensor().size() == stage_size ? tensor()
                                           : group_of(1, stage_size);
  shard_ = shard_size == data_size ? data() : group_of(shape.tensor, shard_size);
  replica_ = group_of(shape.tensor * shard_size, data_size / shard_size);

  using enum comm::Samples;
  for (const Group* group : {&world_, &stage_})
    group->set_samples(data().size() > 1 ? mixed : same);
  for (const Group* group : {&shard_, &replica_}) group->set_samples(different);
  // The axes come last, because the world or the stage may be the same group as one of them.
  for (const MeshAxis axis : kMeshAxes)
    (*this)[axis].set_samples(axis == MeshAxis::data ? different : same);
  if (world_.size() > 1) assumed_samples_ = Group::assume_samples(comm::samples_of(world_));
}

void Mesh::check() const {
  for (const Group* group : {&world_, &stage_, &shard_, &replica_}) group->check();
  for (const Group& group : axes_) group.check();
}

}  // namespace deepshard
