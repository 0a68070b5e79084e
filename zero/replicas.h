#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/zero/inventory.h>

#include <span>

namespace deepshard::zero {

struct Replica {
  std::string name;
  at::Tensor tensor;
};

/// Collective over `world`. Throws on all its ranks, with the name and then `complaint`, unless
/// each tensor has the same bits on all ranks of `group`.
void require_equal(std::span<const Replica> replicas, const Group& group, const Group& world,
                   std::string_view complaint);

/// Collective. A frozen weight or a buffer that differs within the tensor group may be a shard,
/// which rank 0's value would silently destroy. So that is an error.
void require_equal_constants(const Inventory& inventory, const Mesh& mesh);

}  // namespace deepshard::zero
