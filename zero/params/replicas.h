#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/zero/params/param_list.h>

#include <span>

namespace deepshard::zero {

inline constexpr std::string_view kEditedDifferently =
    "was edited differently on different ranks; make the same edit on all. If it follows each "
    "rank's samples, as a codebook does, register it as a buffer, which the engine averages. An "
    "Embedding's max_norm is such an edit too, and is not supported";

struct Replica {
  Replica(std::string its_name, const at::Tensor& tensor);

  std::string name;
  at::Tensor fingerprint;  ///< on the tensor's device
};

/// Collective over `world`. Throws on all its ranks, with the name and then `complaint`, unless
/// each tensor has the same bits on all ranks of `group`. It may leave that to
/// device::DeferredAsserts.
void require_equal(std::span<const Replica> replicas, const Group& group, const Group& world,
                   std::string_view complaint);

/// Collective. A frozen weight or a buffer that differs within the tensor group may be a shard,
/// which rank 0's value would silently destroy. So that is an error.
void require_equal_constant(const NamedTensor& entry, const Mesh& mesh);

/// Collective. Gives a tensor that stays in its own memory rank 0's value, and its configured type.
void replicate(const NamedTensor& entry, const Group& group);

}  // namespace deepshard::zero
