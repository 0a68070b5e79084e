#pragma once

#include <deepshard/kernels/elements.h>

#include <cstdint>

namespace deepshard::kernels::cpu {

template <class Element>
struct ActivationKernels {
  void (*apply)(const Element* x, Element* out, int64_t count);
  void (*gradient)(const Element* gradient, const Element* x, Element* out, int64_t count);
  /// out = activation(x) * up
  void (*gate)(const Element* x, const Element* up, Element* out, int64_t count);
  void (*gate_gradient)(const Element* gradient, const Element* x, const Element* up, Element* of_x,
                        Element* of_up, int64_t count);
};

/// The statistics that a norm has computed for one row. An RMSNorm's mean is 0.
struct Moments {
  float mean;
  float inverse_deviation;
};

template <class Element>
struct NormGradient {
  const Element* gradient;
  const Element* x;
  const float* weight;
  Moments moments;
  const Element* addend;  ///< null, or a further gradient of `x`
  Element* of_x;
  float* of_weight;  ///< added to
  float* of_bias;    ///< added to, by a layer norm
};

struct ChannelSums {
  double factors;
  double products;
};

/// Stands for (x - mean) * scale + y * y_scale + shift.
struct ChannelAffine {
  float mean;
  float scale;
  float y_scale;
  float shift;
};

/// A softmax is exp(score - top) / total.
struct Normalizer {
  float top;
  float total;
};

struct SoftmaxGradient {
  float* scores;    ///< they become their softmax, after a multiplication by `scale`
  float* gradient;  ///< of the softmax; it becomes that of the scores, times `factor`
  float scale;
  Normalizer normalizer;
  float mean;  ///< of the gradient, under the softmax
  float factor;
};

/// The first four have the parts of the reset gate, the update gate and the candidate, in a row.
struct GruInputs {
  const float* from_input;
  const float* input_bias;
  const float* from_state;
  const float* state_bias;
  const float* state;
};

/// The state of a Mersenne Twister.
struct Twister {
  static constexpr int64_t kWords = 624;

  uint32_t words[kWords];  // NOLINT(modernize-avoid-c-arrays): see rows.cpp
  int64_t used;
};

/// The row kernels that read and write fp32 or bf16. They compute in fp32.
template <class Element>
struct TypedRowKernels {
  ActivationKernels<Element> gelu;  ///< in its tanh form
  ActivationKernels<Element> silu;
  /// out = x * cosines + swapped halves of x * sines, or the transpose of that map.
  void (*rotate)(const Element* x, const Element* cosines, const Element* sines, bool transposed,
                 Element* out, int64_t count);
  void (*add)(const Element* a, const Element* b, Element* out, int64_t count);

  Moments (*layer_norm)(const Element* x, const float* weight, const float* bias, float epsilon,
                        Element* out, int64_t count);
  void (*layer_norm_gradient)(const NormGradient<Element>& row, int64_t count);
  /// Returns the inverse of the root mean square.
  float (*rms_norm)(const Element* x, const float* weight, float epsilon, Element* out,
                    int64_t count);
  void (*rms_norm_gradient)(const NormGradient<Element>& row, int64_t count);
  /// Sums (factors - factor_shift), and its products with (x - shift).
  ChannelSums (*channel_sums)(const Element* factors, float factor_shift, const Element* x,
                              float shift, int64_t count);
  /// `y` may be null.
  void (*channel_affine)(const Element* x, const ChannelAffine& with, const Element* y,
                         Element* out, int64_t count);

  float (*log_sum_exp)(const Element* x, int64_t count);
  /// out = (softmax - one_hot(target)) * factor. `out` may be `x`.
  void (*loss_gradient)(const Element* x, float log_sum_exp, int64_t target, float factor,
                        Element* out, int64_t count);
  void (*log_softmax)(const Element* x, Element* out, int64_t count);
  void (*log_softmax_gradient)(const Element* gradient, const Element* result, Element* out,
                               int64_t count);
  float (*dot)(const Element* a, const Element* b, int64_t count);
  /// scores = scores * scale + mask
  void (*add_mask)(float* scores, float scale, const Element* mask, int64_t count);
  /// Writes `success` with that probability, and otherwise 0.
  void (*bernoulli)(Twister& twister, double probability, float success, Element* out,
                    int64_t count);
};

/// The row kernels of one instruction set. Each works on `count` adjacent elements, on the calling
/// thread. Every instruction set gives the same bits.
struct RowKernels {
  TypedRowKernels<float> fp32;
  TypedRowKernels<Bf16Bits> bf16;
  /// scores = cap * tanh(scores * scale / cap). `slopes` gets the derivative of the tanh.
  void (*soft_cap)(float* scores, float scale, float cap, float* slopes, int64_t count);
  /// Turns scores into exp(scores * scale - top), for a scale above 0.
  Normalizer (*exponentiate)(float* scores, float scale, int64_t count);
  void (*softmax_gradient)(const SoftmaxGradient& row, int64_t count);
  void (*multiply)(float* values, const float* factors, int64_t count);
  void (*scale_by)(float* values, float factor, int64_t count);
  /// `saved` gets 5 x `count` values, for `gru_gradient`.
  void (*gru)(const GruInputs& inputs, float* next, float* saved, int64_t count);
  void (*gru_gradient)(const float* gradient, const float* saved, float* of_from_input,
                       float* of_from_state, float* of_state, int64_t count);
  /// Advances the twister as `bernoulli` does.
  void (*skip_draws)(Twister& twister, int64_t count);
};

// rows.cpp is compiled once for each of these.
extern const RowKernels kRowsAvx2;
extern const RowKernels kRowsAvx512;

}  // namespace deepshard::kernels::cpu
