#pragma once

#include <ATen/core/Tensor.h>

// These launch the kernels behind kernels/decoder_layers.h on an accelerator. A call's tensors have
// one type, which `element_type` knows.
namespace deepshard::kernels::gpu {

/// These two are as cpu::rms_norm and cpu::rms_norm_backward.
std::tuple<at::Tensor, at::Tensor, at::Tensor> rms_norm(const at::Tensor& x,
                                                        const std::optional<at::Tensor>& residual,
                                                        const at::Tensor& weight, double epsilon,
                                                        bool adds_one);
std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& gradient,
                                                     const std::optional<at::Tensor>& addend,
                                                     const at::Tensor& x, const at::Tensor& weight,
                                                     const at::Tensor& inverses, bool adds_one);

/// The last dimension of `x` is contiguous, and so are the last two of `angles`, which has a row
/// for each sample. A token's heads are adjacent in `out`.
void rotate(const at::Tensor& x, const at::Tensor& angles, bool transposed, const at::Tensor& out);

at::Tensor gated(bool is_silu, const at::Tensor& x, const at::Tensor& up);
/// Returns the gradients of `x` and `up`.
std::tuple<at::Tensor, at::Tensor> gated_backward(bool is_silu, const at::Tensor& gradient,
                                                  const at::Tensor& x, const at::Tensor& up);

}  // namespace deepshard::kernels::gpu
