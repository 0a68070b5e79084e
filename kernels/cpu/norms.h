#pragma once

#include <ATen/core/Tensor.h>

namespace deepshard::kernels::cpu {

/// Overrides LibTorch's layer norm with the row kernels, on threads with
/// CpuOptions::fused_kernels.
void install_layer_norm();

/// Returns the RMSNorm of `x + residual`, that sum, and each row's inverse root mean square.
/// Without a residual, the sum is empty.
std::tuple<at::Tensor, at::Tensor, at::Tensor> rms_norm(const at::Tensor& x,
                                                        const std::optional<at::Tensor>& residual,
                                                        const at::Tensor& weight, double epsilon,
                                                        bool adds_one);

/// Returns the gradient of the norm's input `x`, plus `addend`, and that of the weight.
std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& gradient,
                                                     const std::optional<at::Tensor>& addend,
                                                     const at::Tensor& x, const at::Tensor& weight,
                                                     const at::Tensor& inverses, bool adds_one);

}  // namespace deepshard::kernels::cpu
