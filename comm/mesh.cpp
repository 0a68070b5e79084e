#include <deepshard/comm/mesh.h>
#include <deepshard/common/fail.h>

namespace deepshard {

Mesh::Mesh(const Group& world, MeshShape shape, const GroupOptions& options) {
  if (shape.tensor < 1 || shape.pipeline < 1 || world.size() % shape.pipeline != 0 ||
      world.size() / shape.pipeline % shape.tensor != 0) {
    fail("{} ranks cannot be divided into {} pipeline stages of {} tensor-parallel ranks",
         world.size(), shape.pipeline, shape.tensor);
  }
  world_ = world.split(0, options);
  const auto axis = [&](int length, int color) {
    if (length == 1) return Group();
    return length == world.size() ? world_ : world_.split(color, options);
  };
  const int stage_size = world.size() / shape.pipeline;
  const int rank = world.rank();
  tensor_ = axis(shape.tensor, rank / shape.tensor);
  pipeline_ = axis(shape.pipeline, rank % stage_size);
  data_ = axis(stage_size / shape.tensor, rank / stage_size * shape.tensor + rank % shape.tensor);
  stage_ = data_.size() == stage_size     ? data_
           : tensor_.size() == stage_size ? tensor_
                                          : axis(stage_size, rank / stage_size);

  using enum comm::Samples;
  for (const Group* group : {&world_, &data_, &tensor_, &pipeline_, &stage_}) {
    const bool spans_data = data_.size() > 1 && (*group == world_ || *group == stage_);
    group->set_samples(*group == data_ ? different : spans_data ? mixed : same);
  }
  if (world_.size() > 1) assumed_samples_ = Group::assume_samples(comm::samples_of(world_));
}

void Mesh::check() const {
  for (const Group* group : {&world_, &data_, &tensor_, &pipeline_, &stage_}) group->check();
}

}  // namespace deepshard
