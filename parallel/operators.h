#pragma once

#include <deepshard/comm/group.h>

// These are collectives that autograd can differentiate, any number of times. A tensor is either
// replicated (the same on all ranks of the group) or local (different on each rank). With a group
// of one rank, each collective is the identity.
//
// The ranks of a tensor-parallel group compute one loss together. Data-parallel ranks each have a
// loss, and the engine takes their mean. So do sequence-parallel ranks, whose losses are equal.
// Backward gives the gradient of that one loss, or of that mean.
namespace deepshard::parallel {

/// Lets each rank use a replicated tensor in a different computation, like Megatron's copy into the
/// tensor-parallel region.
DEEPSHARD_API at::Tensor share(const at::Tensor& replicated, const Group& group);

/// Returns the sum of the ranks' tensors, replicated.
DEEPSHARD_API at::Tensor sum(const at::Tensor& local, const Group& group);

/// Concatenates the ranks' tensors, which must have the same shape, along `dim`. The result is
/// replicated.
DEEPSHARD_API at::Tensor gather(const at::Tensor& local, const Group& group, int64_t dim = -1);

/// Returns this rank's equal part of the dimension `dim`.
DEEPSHARD_API at::Tensor scatter(const at::Tensor& replicated, const Group& group,
                                 int64_t dim = -1);

// These two are Megatron's sequence-parallel operators. They work on the first dimension, and each
// is the other's gradient.

/// Does `share(gather(local))`, with half the traffic in backward.
at::Tensor gather_and_share(const at::Tensor& local, const Group& group);
/// Does `scatter(sum(local))`, with half the traffic.
at::Tensor sum_and_scatter(const at::Tensor& local, const Group& group);

/// Replaces `sum` over data-parallel ranks on a rank whose term depends on no parameter.
at::Tensor sum_without_samples(const at::Tensor& local, const Group& group);

}  // namespace deepshard::parallel
