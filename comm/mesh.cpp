#include <deepshard/comm/mesh.h>
#include <deepshard/comm/monitor.h>
#include <deepshard/common/fail.h>

namespace deepshard {

std::string_view name_of(MeshAxis axis) {
  constexpr std::array kNames{"data", "tensor", "pipeline", "sequence", "expert"};
  return kNames[static_cast<size_t>(axis)];
}

Mesh::Mesh(const Group& world, MeshShape shape, const GroupOptions& options) {
  if (shape.tensor < 1 || shape.pipeline < 1 || world.size() % shape.pipeline != 0 ||
      world.size() / shape.pipeline % shape.tensor != 0) {
    fail("{} ranks cannot be divided into {} pipeline stages of {} tensor-parallel ranks",
         world.size(), shape.pipeline, shape.tensor);
  }
  const int stage_size = world.size() / shape.pipeline;
  const int data_size = stage_size / shape.tensor;  // with the sequence axis
  for (const auto& [axis, length] :
       {std::pair(MeshAxis::sequence, shape.sequence), std::pair(MeshAxis::expert, shape.expert)}) {
    if (length < 1 || data_size % length != 0)
      fail("{} ranks cannot be divided into {} groups of {}", data_size, name_of(axis), length);
  }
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
       {std::pair(MeshAxis::tensor, shape.tensor), std::pair(MeshAxis::sequence, shape.sequence),
        std::pair(MeshAxis::data, data_size / shape.sequence),
        std::pair(MeshAxis::pipeline, shape.pipeline)}) {
    axes_[static_cast<size_t>(axis)] = group_of(stride, length);
    stride *= length;
  }
  // These are the ranks that are `step` apart along the data and sequence axes.
  const auto zero_groups_of = [&](const Group& all, int step, int shards) {
    return ZeroGroups{all, shards == all.size() ? all : group_of(shape.tensor * step, shards),
                      group_of(shape.tensor * step * shards, all.size() / shards)};
  };
  dense_ = zero_groups_of(shape.sequence == 1 ? data() : group_of(shape.tensor, data_size), 1,
                          shard_size);
  axes_[static_cast<size_t>(MeshAxis::expert)] =
      shape.expert == data_size ? dense_.all : group_of(shape.tensor, shape.expert);
  experts_ = shape.expert == 1
                 ? dense_
                 : zero_groups_of(group_of(shape.tensor * shape.expert, data_size / shape.expert),
                                  shape.expert,
                                  shard_size % shape.expert == 0 ? shard_size / shape.expert : 1);
  stage_ = data_size == stage_size         ? dense_.all
           : tensor().size() == stage_size ? tensor()
                                           : group_of(1, stage_size);

  using enum comm::Samples;
  for (const Group* group : {&world_, &stage_}) group->set_samples(data_size > 1 ? mixed : same);
  for (const ZeroGroups* groups : {&dense_, &experts_}) {
    for (const Group* group : {&groups->all, &groups->shard, &groups->replica, &expert()})
      group->set_samples(different);
  }
  // The axes come last, because any other group may be the same as one of them.
  for (const MeshAxis axis : kMeshAxes)
    (*this)[axis].set_samples(axis == MeshAxis::data       ? different
                              : axis == MeshAxis::sequence ? split
                                                           : same);
  if (world_.size() > 1) assumed_samples_ = Group::assume_samples(comm::samples_of(world_));
}

Mesh Mesh::undivided() const {
  Mesh whole = *this;
  for (const MeshAxis axis : {MeshAxis::tensor, MeshAxis::sequence, MeshAxis::expert})
    whole.axes_[static_cast<size_t>(axis)] = Group();
  whole.stage_ = data();
  whole.dense_ = whole.experts_ = {data(), data(), Group()};
  return whole;
}

void Mesh::check() const {
  for (const Group* group : {&world_, &stage_, &dense_.all, &dense_.shard, &dense_.replica,
                             &experts_.all, &experts_.shard, &experts_.replica})
    group->check();
  for (const Group& group : axes_) group.check();
}

}  // namespace deepshard
