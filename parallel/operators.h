#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/config_schemas/api.h>

// Collectives that autograd can differentiate, any number of times. A tensor is either replicated,
// the same on all ranks of the group, or each rank's own. With a group of one, each is the
// identity.
namespace deepshard::parallel {

/// Lets each rank use a replicated tensor in its own way. Backward sums the ranks' gradients.
DEEPSHARD_API at::Tensor share(const at::Tensor& replicated, const Group& group);

/// The replicated sum of the ranks' tensors.
DEEPSHARD_API at::Tensor sum(const at::Tensor& own, const Group& group);

/// The ranks' tensors, joined along the last dimension and replicated.
DEEPSHARD_API at::Tensor gather(const at::Tensor& own, const Group& group);

/// This rank's equal part of the last dimension.
DEEPSHARD_API at::Tensor scatter(const at::Tensor& replicated, const Group& group);

}  // namespace deepshard::parallel
