#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/device/mixed_types.h>

namespace deepshard::parallel {

/// Collective. BatchNorm as one process would compute it on all the ranks' inputs together. Those
/// may differ in size, and be empty.
at::Tensor sync_batch_norm(const device::BatchNormCall& call, const Group& data);

}  // namespace deepshard::parallel
