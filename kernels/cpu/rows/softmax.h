#pragma once

// These are the row kernels for the softmax, in a loss and in attention.

#include <deepshard/kernels/cpu/rows/math.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

/// Returns the maximum. It skips NaNs, which the sum that follows still propagates.
template <class Element>
float largest(const Element* x, int64_t count) {
  return reduce(
      count, -kInfinity, [=](int64_t i) { return widen(x[i]); },
      [](float a, float b) { return b > a ? b : a; });
}

/// Sums in blocks, because one running sum would round away a large vocabulary's unlikely tokens.
/// Adam magnifies that error, since it has the same direction in every step.
template <class Element>
float sum_of_exponentials(const Element* x, float top, int64_t count) {
  constexpr int64_t kBlock = 2048;
  double total = 0;
  for (int64_t at = 0; at < count; at += kBlock) {
    total += sum(count - at < kBlock ? count - at : kBlock,
                 [=](int64_t i) { return exponential(widen(x[at + i]) - top); });
  }
  return static_cast<float>(total);
}

template <class Element>
float log_sum_exp(const Element* x, int64_t count) {
  const float top = largest(x, count);
  return top + __builtin_logf(sum_of_exponentials(x, top, count));
}

template <class Element>
void loss_gradient(const Element* x, float log_sum, int64_t target, float factor, Element* out,
                   int64_t count) {
  const float chosen = exponential(widen(x[target]) - log_sum);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = narrow<Element>(exponential(widen(x[i]) - log_sum) * factor);
  out[target] = narrow<Element>((chosen - 1) * factor);
}

template <class Element>
void log_softmax(const Element* x, Element* out, int64_t count) {
  const float top = largest(x, count);
  const float rest = __builtin_logf(sum_of_exponentials(x, top, count));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = narrow<Element>(widen(x[i]) - top - rest);
}

template <class Element>
void log_softmax_gradient(const Element* gradient, const Element* result, Element* out,
                          int64_t count) {
  const float total = sum(count, [=](int64_t i) { return widen(gradient[i]); });
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = narrow<Element>(widen(gradient[i]) - exponential(widen(result[i])) * total);
}

template <class Element>
float dot(const Element* a, const Element* b, int64_t count) {
  return sum(count, [=](int64_t i) { return widen(a[i]) * widen(b[i]); });
}

template <class Element>
void add_mask(float* scores, float scale, const Element* mask, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) scores[i] = scores[i] * scale + widen(mask[i]);
}

inline void soft_cap(float* scores, float scale, float cap, float* slopes, int64_t count) {
  const float inner = scale / cap;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float value = hyperbolic_tangent(scores[i] * inner);
    scores[i] = value * cap;
    slopes[i] = 1 - value * value;
  }
}

inline Normalizer exponentiate(float* scores, float scale, int64_t count) {
  const float found = largest(scores, count) * scale;
  // As in LibTorch, a row that may see nothing gets zeros.
  const float top = found == -kInfinity ? 0 : found;
  const float total =
      sum(count, [=](int64_t i) { return scores[i] = exponential(scores[i] * scale - top); });
  return {top, total == 0 ? 1 : total};
}

inline void softmax_gradient(const SoftmaxGradient& given, int64_t count) {
  const SoftmaxGradient row = given;  // so that the stores below cannot alias it
  const float inverse = 1 / row.normalizer.total;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    row.scores[i] = exponential(row.scores[i] * row.scale - row.normalizer.top) * inverse;
    row.gradient[i] = row.scores[i] * (row.gradient[i] - row.mean) * row.factor;
  }
}

inline void multiply(float* values, const float* factors, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) values[i] *= factors[i];
}

inline void scale_by(float* values, float factor, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
