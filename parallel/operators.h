#pragma once

#include <deepshard/comm/group.h>

// Collectives that autograd can differentiate, any number of times. A tensor is either replicated,
// the same on all ranks of the group, or each rank's own. With a group of one, each is the
// identity.
//
// The ranks of a tensor group compute one loss together. Data-parallel ranks each have a loss, and
// the engine takes the mean of those. Backward gives the gradient of that one loss, or of that
// mean.
namespace deepshard::parallel {

/// Lets each rank use a replicated tensor in its own way.
DEEPSHARD_API at::Tensor share(const at::Tensor& replicated, const Group& group);

/// The replicated sum of the ranks' tensors.
DEEPSHARD_API at::Tensor sum(const at::Tensor& own, const Group& group);

/// The ranks' tensors, which must have one shape, joined along `dim` and replicated.
DEEPSHARD_API at::Tensor gather(const at::Tensor& own, const Group& group, int64_t dim = -1);

/// This rank's equal part of the last dimension.
DEEPSHARD_API at::Tensor scatter(const at::Tensor& replicated, const Group& group);

/// As `sum` over data-parallel ranks, on a rank whose term depends on no weight.
at::Tensor sum_without_samples(const at::Tensor& own, const Group& group);

}  // namespace deepshard::parallel
