#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/precision/mixed_types.h>

namespace deepshard::parallel {

/// Collective. Computes BatchNorm as one process would on all the ranks' inputs together. The
/// inputs may differ in size, and may be empty.
at::Tensor sync_batch_norm(const precision::BatchNormCall& call, const Group& data);

}  // namespace deepshard::parallel
