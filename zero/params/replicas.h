#pragma once

#include <deepshard/comm/mesh.h>
#include <deepshard/zero/params/param_list.h>

#include <span>

namespace deepshard::zero {

inline constexpr std::string_view kEditedDifferently =
    "was edited differently on different ranks; make the same edit on all. If it follows each "
    "rank's samples, as a codebook does, register it as a buffer, which the engine averages. An "
    "Embedding's max_norm is such an edit too, and is not supported";

/// Identifies this rank's copy of a tensor, for a comparison between ranks.
struct Replica {
  Replica(std::string its_name, const at::Tensor& tensor, const Placement& placement = {});

  std::string name;
  at::Tensor fingerprint;  ///< on the tensor's device
  bool is_expert_parallel;
};

/// Collective over `world`. Throws on all its ranks, with the name and then `complaint`, unless
/// each tensor has the same bits on all ranks of `group`. The check may be a deferred assert.
void require_equal(std::span<const Replica> replicas, const Group& group, const Group& world,
                   std::string_view complaint);

/// Does `require_equal` among the ranks of the stage that hold each tensor, or with `which`, among
/// that part of them.
void require_equal_copies(std::span<const Replica> replicas, const Mesh& mesh,
                          std::string_view complaint, Group ZeroGroups::* which = &ZeroGroups::all);

/// Collective. Throws Error if a frozen parameter or a buffer differs within the tensor-parallel
/// group. It may be a shard, which rank 0's value would silently destroy.
void require_equal_constant(const NamedTensor& entry, const Mesh& mesh);

/// Collective. Gives all ranks rank 0's values of a contiguous tensor, but sends them only if some
/// rank has others. Returns whether this rank had.
bool broadcast_if_different(const at::Tensor& values, const Group& group, const std::string& label);

/// Collective. Gives a tensor that stays in its own memory rank 0's value, and its configured type.
void replicate(const NamedTensor& entry, const Group& group);

}  // namespace deepshard::zero
