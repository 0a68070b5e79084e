#pragma once

#include <deepshard/activation/reversible/blocks.h>

// The arithmetic of reversible blocks.
namespace deepshard::reversible {

/// What flows between blocks: one tensor, or a coupling's halves, of which it next changes the
/// first.
using Streams = std::vector<at::Tensor>;

/// In fp32 at least.
at::ScalarType stream_type(at::ScalarType type);
/// What a module with an inverse of its own gets: the type of its weights if that is 16-bit, and
/// else that of the streams.
at::ScalarType type_for(const torch::nn::Module& module, const at::Tensor& values);

/// Dense copies, as streams. Throws Error if it cannot be halved.
Streams halves_of(const at::Tensor& whole, int64_t dim);
at::Tensor joined(const Streams& streams, int64_t dim);

/// Throws Error if the call edits the stream.
at::Tensor run_on(const Call& call, const at::Tensor& stream, at::ScalarType type);

/// A stream after a branch's result has changed it, and the reverse. Both throw Error for a result
/// of the wrong shape.
at::Tensor mixed(CouplingFn coupling_fn, const at::Tensor& stream, const at::Tensor& change,
                 int64_t dim);
at::Tensor unmixed(CouplingFn coupling_fn, const at::Tensor& stream, const at::Tensor& change,
                   int64_t dim);

}  // namespace deepshard::reversible
