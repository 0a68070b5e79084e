// Differentiable collectives share their ranks with the engine's own gathers and reductions. Ranks
// that use different parameters reach those at different times, so the engine must know of the
// collectives in the graph.
#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::torch_ext {

/// Stands for the number of data-parallel ranks, if all of them reach a collective at the same
/// point of the model, though each in a smaller group.
inline constexpr int kAllDataRanks = -1;

/// Marks the tensor's `grad_fn` as running a collective among `ranks` data-parallel ranks.
void mark_collective(const at::Tensor& result, int ranks);

/// Returns the number of ranks that `mark_collective` gave the node, or 0 if it has no mark.
int collective_ranks(const torch::autograd::Node& node);

/// Calls the listener. It must precede each differentiable collective, in forward and in backward.
void before_collective(int ranks);
void set_collective_listener(void (*listener)(int ranks));

}  // namespace deepshard::torch_ext
