// Differentiable collectives share their ranks with the engine's own gathers and reductions. Ranks
// that use different weights reach those at different times, so the engine must know of them.
#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::torch_ext {

/// Notes that the tensor's `grad_fn` runs a collective among so many data-parallel ranks.
void mark_collective(const at::Tensor& result, int ranks);

/// 0 if the node has no such mark.
int collective_ranks(const torch::autograd::Node& node);

/// To be called before each such collective, in forward and in backward.
void before_collective(int ranks);
void set_collective_listener(void (*listener)(int ranks));

}  // namespace deepshard::torch_ext
