#pragma once

#include <deepshard/kernels/elements.h>

#include <cstdint>

namespace deepshard::kernels::cpu {

/// The row kernels that read and write fp32 or bf16. They compute in fp32.
template <class Element>
struct TypedRowKernels {
  /// Computes GELU's tanh approximation.
  void (*gelu)(const Element* x, Element* out, int64_t count);
  void (*gelu_gradient)(const Element* gradient, const Element* x, Element* out, int64_t count);
  float (*log_sum_exp)(const Element* x, int64_t count);
  /// out = (softmax - one_hot(target)) * factor. `out` may be `x`.
  void (*loss_gradient)(const Element* x, float log_sum_exp, int64_t target, float factor,
                        Element* out, int64_t count);
};

/// The statistics that a layer norm has computed for one row.
struct Moments {
  float mean;
  float inverse_deviation;
};

struct NormGradient {
  const float* gradient;
  const float* x;
  const float* weight;
  Moments moments;
  float* of_x;
  float* of_weight;  ///< added to
  float* of_bias;    ///< added to
};

/// The row kernels of one instruction set. Each works on `count` adjacent elements, on the calling
/// thread. Every instruction set gives the same bits.
struct RowKernels {
  TypedRowKernels<float> fp32;
  TypedRowKernels<Bf16Bits> bf16;
  void (*log_softmax)(const float* x, float* out, int64_t count);
  void (*log_softmax_gradient)(const float* gradient, const float* result, float* out,
                               int64_t count);
  Moments (*norm)(const float* x, const float* weight, const float* bias, float epsilon, float* out,
                  int64_t count);
  void (*norm_gradient)(const NormGradient& row, int64_t count);
  /// Turns scores into softmax(scale * scores), for a scale above 0. Returns their log-sum-exp.
  float (*softmax)(float* scores, float scale, int64_t count);
  /// Turns the scores into their softmax again, and the gradient of that into the scores'. `mean`
  /// is that gradient's mean under the softmax.
  void (*softmax_gradient)(float* scores, float* gradient, float scale, float log_sum_exp,
                           float mean, int64_t count);
  float (*dot)(const float* a, const float* b, int64_t count);
};

// rows.cpp is compiled once for each of these.
extern const RowKernels kRowsAvx2;
extern const RowKernels kRowsAvx512;

}  // namespace deepshard::kernels::cpu
