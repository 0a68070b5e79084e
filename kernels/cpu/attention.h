#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

// This computes attention a band of queries at a time, with the builtin matmul kernel, so its
// memory is linear in the length. It skips the keys that no query of a band may see. It keeps to
// the layouts of LibTorch's fused operator, so either's backward can follow either's forward.
namespace deepshard::kernels::cpu {

/// The arguments of one attention call. The tensors are [samples, heads, length, size], all fp32 or
/// all bf16, with adjacent elements in a row. Several query heads may share a key head.
struct Attention {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  /// It is undefined, or added to the scores. It has their shape, and adjacent elements in a row.
  at::Tensor mask;
  /// If there are any, a single sample consists of examples of these lengths, and has no mask.
  at::IntArrayRef lengths;
  bool causal;
  int64_t window;  ///< how many keys a causal query sees, including its own; 0 is all
  double scale;    ///< above 0
  double cap;      ///< a soft cap on the scores, or 0
  /// The dropout's mask is the one that LibTorch would draw for each example in turn.
  double dropout;
};

/// What the forward pass leaves for the backward pass.
struct Attended {
  at::Tensor result;
  // A query's weights are exp(score - top) / total. Both are [samples, heads, length].
  at::Tensor tops;
  at::Tensor totals;    ///< for backward, undefined means 1
  at::Tensor twisters;  ///< with dropout, the generator's state at the start of each head
};

/// The result has the queries' layout if `like_queries`. Otherwise a token's heads are adjacent.
Attended attend(const Attention& call, bool like_queries);

/// Returns the gradients of the queries, the keys and the values.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_gradients(const Attention& call,
                                                                   const Attended& forward,
                                                                   const at::Tensor& gradient);

}  // namespace deepshard::kernels::cpu
