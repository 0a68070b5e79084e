#pragma once

// These are the row kernels for layer norm, RMSNorm and batch norm.

#include <deepshard/kernels/cpu/rows/math.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

template <class Element>
Moments layer_norm(const Element* x, const float* weight, const float* bias, float epsilon,
                   Element* out, int64_t count) {
  const auto size = static_cast<float>(count);
  // The second term corrects the first's rounding, so that a constant row has no deviation.
  const float rough = sum(count, [=](int64_t i) { return widen(x[i]); }) / size;
  const float mean = rough + sum(count, [=](int64_t i) { return widen(x[i]) - rough; }) / size;
  const float squares =
      sum(count, [=](int64_t i) { return (widen(x[i]) - mean) * (widen(x[i]) - mean); });
  const float inverse = 1 / __builtin_sqrtf(squares / size + epsilon);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = narrow<Element>(__builtin_fmaf((widen(x[i]) - mean) * inverse, weight[i], bias[i]));
  return {mean, inverse};
}

template <class Element>
float rms_norm(const Element* x, const float* weight, float epsilon, Element* out, int64_t count) {
  const float squares = sum(count, [=](int64_t i) { return widen(x[i]) * widen(x[i]); });
  const float inverse = 1 / __builtin_sqrtf(squares / static_cast<float>(count) + epsilon);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = narrow<Element>(widen(x[i]) * inverse * weight[i]);
  return inverse;
}

template <class Element>
void add(const Element* a, const Element* b, Element* out, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = narrow<Element>(widen(a[i]) + widen(b[i]));
}

template <bool IsCentered, class Element>
void norm_gradient(const NormGradient<Element>& given, int64_t count) {
  const NormGradient<Element> row = given;  // so that the stores below cannot alias it
  const auto size = static_cast<float>(count);
  const auto normal = [=](int64_t i) {
    return (widen(row.x[i]) - row.moments.mean) * row.moments.inverse_deviation;
  };
  const auto weighted = [=](int64_t i) { return widen(row.gradient[i]) * row.weight[i]; };
  const float mean = IsCentered ? sum(count, weighted) / size : 0;
  const float along = sum(count, [=](int64_t i) { return weighted(i) * normal(i); }) / size;
  const auto finish = [=](auto addend) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const float at = normal(i);
      row.of_x[i] = narrow<Element>(
          (weighted(i) - mean - at * along) * row.moments.inverse_deviation + addend(i));
      row.of_weight[i] = __builtin_fmaf(widen(row.gradient[i]), at, row.of_weight[i]);
      if constexpr (IsCentered) row.of_bias[i] += widen(row.gradient[i]);
    }
  };
  if (row.addend == nullptr) return finish([](int64_t) { return 0.0F; });
  finish([=](int64_t i) { return widen(row.addend[i]); });
}

/// Sums in blocks, because an image has too many pixels for one running sum in fp32.
template <class Term>
DEEPSHARD_ELEMENTWISE double long_sum(int64_t count, Term term) {
  constexpr int64_t kBlock = 1024;
  double total = 0;
  for (int64_t at = 0; at < count; at += kBlock)
    total +=
        sum(count - at < kBlock ? count - at : kBlock, [=](int64_t i) { return term(at + i); });
  return total;
}

template <class Element>
ChannelSums channel_sums(const Element* factors, float factor_shift, const Element* x, float shift,
                         int64_t count) {
  const auto factor = [=](int64_t i) { return widen(factors[i]) - factor_shift; };
  return {long_sum(count, factor),
          long_sum(count, [=](int64_t i) { return factor(i) * (widen(x[i]) - shift); })};
}

template <class Element>
void channel_affine(const Element* x, const ChannelAffine& given, const Element* y, Element* out,
                    int64_t count) {
  const ChannelAffine with = given;
  const auto finish = [=](auto addend) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i)
      out[i] = narrow<Element>(__builtin_fmaf(widen(x[i]) - with.mean, with.scale, addend(i)));
  };
  if (y == nullptr) return finish([=](int64_t) { return with.shift; });
  finish([=](int64_t i) { return __builtin_fmaf(widen(y[i]), with.y_scale, with.shift); });
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
