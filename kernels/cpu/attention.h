#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

// This computes attention with the builtin matmul kernel, a band of queries at a time. It keeps to
// the layouts of LibTorch's fused operator, so either's backward can follow either's forward.
namespace deepshard::kernels::cpu {

/// The arguments of one attention call. The tensors are fp32 [samples, heads, length, size], with
/// adjacent elements in a row. Several query heads may share a key head.
struct Attention {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  bool causal;
  float scale;
};

/// Returns the result, and each query's log-sum-exp.
std::tuple<at::Tensor, at::Tensor> attend(const Attention& call);

/// Returns the gradients of the queries, the keys and the values.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_gradients(const Attention& call,
                                                                   const at::Tensor& result,
                                                                   const at::Tensor& log_sums,
                                                                   const at::Tensor& gradient);

}  // namespace deepshard::kernels::cpu
