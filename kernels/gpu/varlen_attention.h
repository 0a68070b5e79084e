#pragma once

#include <deepshard/kernels/cpu/attention.h>

// `scaled_dot_product_attention` takes packed examples and windows only as a mask of the full
// attention matrix. The fused kernels below it take them directly: FlashAttention in 16 bits, and
// the memory-efficient kernel in fp32.
namespace deepshard::kernels::gpu {

/// Whether this is a causal call on an accelerator, with packed examples or a window, that one of
/// those kernels can compute.
bool fits_varlen_attention(const cpu::Attention& call);

/// Computes such a call, with autograd. Returns [tokens, heads, size].
at::Tensor varlen_attention(const cpu::Attention& call);

}  // namespace deepshard::kernels::gpu
