// The row kernels are plain loops that the compiler vectorises, once per instruction set, with
// DEEPSHARD_ROWS naming the table. Like gemm.cpp, this file must not instantiate shared inline
// functions, such as std::array's members.
#include <deepshard/kernels/cpu/rows/elementwise.h>
#include <deepshard/kernels/cpu/rows/norms.h>
#include <deepshard/kernels/cpu/rows/softmax.h>
#include <deepshard/kernels/cpu/rows/twister.h>

namespace deepshard::kernels::cpu {
namespace {

template <class Element>
constexpr TypedRowKernels<Element> kTyped{.gelu = kActivation<Gelu, Element>,
                                          .silu = kActivation<Silu, Element>,
                                          .rotate = rotate,
                                          .add = add,
                                          .layer_norm = layer_norm,
                                          .layer_norm_gradient = norm_gradient<true>,
                                          .rms_norm = rms_norm,
                                          .rms_norm_gradient = norm_gradient<false>,
                                          .channel_sums = channel_sums,
                                          .channel_affine = channel_affine,
                                          .log_sum_exp = log_sum_exp,
                                          .loss_gradient = loss_gradient,
                                          .log_softmax = log_softmax,
                                          .log_softmax_gradient = log_softmax_gradient,
                                          .dot = dot,
                                          .add_mask = add_mask,
                                          .bernoulli = bernoulli};

}  // namespace

const RowKernels DEEPSHARD_ROWS{.fp32 = kTyped<float>,
                                .bf16 = kTyped<Bf16Bits>,
                                .soft_cap = soft_cap,
                                .exponentiate = exponentiate,
                                .softmax_gradient = softmax_gradient,
                                .multiply = multiply,
                                .scale_by = scale_by,
                                .gru = gru,
                                .gru_gradient = gru_gradient,
                                .skip_draws = skip_draws};

}  // namespace deepshard::kernels::cpu
