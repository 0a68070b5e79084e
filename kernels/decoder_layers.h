#pragma once

#include <ATen/core/Tensor.h>

// These are the layers of a decoder that lie between its matmuls. Each is one fused kernel,
// on the CPU or an accelerator, if this thread's options allow it, and otherwise consists of
// LibTorch's operators.
namespace deepshard::kernels {

struct RmsNorm {
  at::Tensor weight;
  double epsilon;
  bool adds_one;  ///< to the weight, as in Gemma
};

struct Normed {
  at::Tensor input;  ///< with the residual
  at::Tensor output;
};

/// Normalizes `x + residual` over the last dimension. `residual` may be undefined.
Normed rms_norm(const at::Tensor& x, const at::Tensor& residual, const RmsNorm& norm);

/// Returns `heads * cosines + heads.roll(size / 2, -1) * sines`. `heads` is [rows, heads, length,
/// size], and `table` has the cosines and the sines, as [2, 1 or rows, 1, length, size].
at::Tensor rotate(const at::Tensor& heads, const at::Tensor& table);

enum class Gate : int64_t { silu, gelu_tanh };

/// Returns the gate's function of `x`, times `up`.
at::Tensor gated(Gate gate, const at::Tensor& x, const at::Tensor& up);

}  // namespace deepshard::kernels
