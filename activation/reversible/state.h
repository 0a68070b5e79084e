#pragma once

#include <deepshard/activation/reversible/blocks.h>

// This file has the arithmetic of reversible blocks.
namespace deepshard::reversible {

/// The state is what passes from block to block: either one tensor, or a coupling's two halves. The
/// coupling changes the first half next.
using State = std::vector<at::Tensor>;

/// Returns the type in which the state is held, which is at least fp32.
at::ScalarType state_type(at::ScalarType type);
/// Returns the input type for a module that has its own inverse: the type of its parameters if that
/// is 16-bit, and otherwise the state's.
at::ScalarType type_for(const torch::nn::Module& module, const at::Tensor& values);

/// Returns dense copies of the two halves, in the state's type. Throws Error if the tensor cannot
/// be halved.
State halves_of(const at::Tensor& full, int64_t dim);
at::Tensor joined(const State& state, int64_t dim);

/// Runs the call on `input`, cast to `type`. Throws Error if the call edits `input`.
at::Tensor run_on(const Call& call, const at::Tensor& input, at::ScalarType type);

/// `mixed` changes a half by a branch's result, and `unmixed` reverses that. Both throw Error if
/// the result has the wrong shape.
at::Tensor mixed(CouplingFn coupling_fn, const at::Tensor& half, const at::Tensor& change,
                 int64_t dim);
at::Tensor unmixed(CouplingFn coupling_fn, const at::Tensor& half, const at::Tensor& change,
                   int64_t dim);

}  // namespace deepshard::reversible
