#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/precision/mixed_types.h>

namespace deepshard::parallel {

/// Collective. BatchNorm as one process would compute it on all the ranks' inputs together. Those
/// may differ in size, and be empty.
at::Tensor sync_batch_norm(const precision::BatchNormCall& call, const Group& data);

}  // namespace deepshard::parallel
