#pragma once

#include <deepshard/kernels/cpu/attention.h>

namespace deepshard::kernels {

/// Whether this thread's CPU options give the call to deepshard's attention kernel.
bool fits_fused_attention(const cpu::Attention& call);

/// Computes such a call, with autograd. Returns [samples, heads, length, size].
at::Tensor fused_attention(const cpu::Attention& call);

/// Offers `scaled_dot_product_attention` to the kernel from now on.
void install_attention();

}  // namespace deepshard::kernels
