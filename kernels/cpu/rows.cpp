// These plain loops are vectorised by the compiler, once per instruction set, with DEEPSHARD_ROWS
// naming the table. Like gemm.cpp, this file must not instantiate shared inline functions.
#include <deepshard/kernels/cpu/rows.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are shared inline functions
#include <numbers>

namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kLanes = 32;
constexpr float kInfinity = __builtin_inff();

/// Computes exp(x) for x up to 80, within 2 units of the last place. Below -80 it returns 0, so
/// that no slow subnormal follows.
DEEPSHARD_ELEMENTWISE float exponential(float x) {
  constexpr float kRounder = 12583039.0F;  // 1.5 * 2^23, plus the exponent's bias
  const float shifted = __builtin_fmaf(x, std::numbers::log2e_v<float>, kRounder);
  const float whole = shifted - kRounder;
  constexpr float kShortLn2 = 22713.0F / 32768;  // so short that its multiples are exact
  constexpr auto kRestOfLn2 = static_cast<float>(std::numbers::ln2 - kShortLn2);
  const float rest = __builtin_fmaf(whole, -kRestOfLn2, __builtin_fmaf(whole, -kShortLn2, x));
  float series = 1.0F / 5040;
  series = __builtin_fmaf(series, rest, 1.0F / 720);
  series = __builtin_fmaf(series, rest, 1.0F / 120);
  series = __builtin_fmaf(series, rest, 1.0F / 24);
  series = __builtin_fmaf(series, rest, 1.0F / 6);
  series = __builtin_fmaf(series, rest, 0.5F);
  series = __builtin_fmaf(series, rest, 1);
  series = __builtin_fmaf(series, rest, 1);
  const auto power = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, shifted) << 23);
  return x < -80 ? 0 : series * power;
}

/// Reduces in a fixed number of lanes, so that the order is the same at every vector width.
template <class Term, class Join>
DEEPSHARD_ELEMENTWISE float reduce(int64_t count, float start, Term term, Join join) {
  alignas(64) float lanes[kLanes];
  for (float& lane : lanes) lane = start;
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
#pragma omp simd
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = join(lanes[i], term(at + i));
  }
#pragma omp simd
  for (int64_t i = 0; i < count - at; ++i) lanes[i] = join(lanes[i], term(at + i));
#pragma GCC unroll 5
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) lanes[i] = join(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

template <class Term>
DEEPSHARD_ELEMENTWISE float sum(int64_t count, Term term) {
  return reduce(count, 0, term, [](float a, float b) { return a + b; });
}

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

// (1 + tanh(u)) / 2 is the logistic function of 2u.
constexpr float kLinear = 1.59576912F;  // 2 * sqrt(2 / pi)
constexpr float kCubic = kLinear * 0.044715F;

struct Logistic {
  float value;
  float slope;
};

DEEPSHARD_ELEMENTWISE Logistic gelu_gate(float x) {
  const float small = exponential(-__builtin_fabsf(x * __builtin_fmaf(kCubic, x * x, kLinear)));
  const float large = 1 / (1 + small);
  return {x < 0 ? small * large : large, small * large * large};
}

template <class Element>
void gelu(const Element* x, Element* out, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = narrow<Element>(widen(x[i]) * gelu_gate(widen(x[i])).value);
}

template <class Element>
void gelu_gradient(const Element* gradient, const Element* x, Element* out, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float at = widen(x[i]);
    const float inner = __builtin_fmaf(3 * kCubic, at * at, kLinear);
    out[i] = narrow<Element>(widen(gradient[i]) *
                             __builtin_fmaf(gelu_gate(at).slope * at, inner, gelu_gate(at).value));
  }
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

void log_softmax(const float* x, float* out, int64_t count) {
  const float top = largest(x, count);
  const float rest = __builtin_logf(sum_of_exponentials(x, top, count));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = x[i] - top - rest;
}

void log_softmax_gradient(const float* gradient, const float* result, float* out, int64_t count) {
  const float total = sum(count, [=](int64_t i) { return gradient[i]; });
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) out[i] = gradient[i] - exponential(result[i]) * total;
}

Moments norm(const float* x, const float* weight, const float* bias, float epsilon, float* out,
             int64_t count) {
  const auto size = static_cast<float>(count);
  // The second term corrects the first's rounding, so that a constant row has no deviation.
  const float rough = sum(count, [=](int64_t i) { return x[i]; }) / size;
  const float mean = rough + sum(count, [=](int64_t i) { return x[i] - rough; }) / size;
  const float squares = sum(count, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  const float inverse = 1 / __builtin_sqrtf(squares / size + epsilon);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    out[i] = __builtin_fmaf((x[i] - mean) * inverse, weight[i], bias[i]);
  return {mean, inverse};
}

void norm_gradient(const NormGradient& given, int64_t count) {
  const NormGradient row = given;  // so that the stores below cannot alias it
  const auto size = static_cast<float>(count);
  const auto normal = [=](int64_t i) {
    return (row.x[i] - row.moments.mean) * row.moments.inverse_deviation;
  };
  const auto weighted = [=](int64_t i) { return row.gradient[i] * row.weight[i]; };
  const float mean = sum(count, weighted) / size;
  const float along = sum(count, [=](int64_t i) { return weighted(i) * normal(i); }) / size;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float at = normal(i);
    row.of_x[i] = (weighted(i) - mean - at * along) * row.moments.inverse_deviation;
    row.of_weight[i] = __builtin_fmaf(row.gradient[i], at, row.of_weight[i]);
    row.of_bias[i] += row.gradient[i];
  }
}

float softmax(float* scores, float scale, int64_t count) {
  const float found = largest(scores, count) * scale;
  // As in LibTorch, a row that may see nothing gets zeros.
  const float top = found == -kInfinity ? 0 : found;
  const float terms =
      sum(count, [=](int64_t i) { return scores[i] = exponential(scores[i] * scale - top); });
  const float total = terms == 0 ? 1 : terms;
  const float inverse = 1 / total;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) scores[i] *= inverse;
  return top + __builtin_logf(total);
}

void softmax_gradient(float* scores, float* gradient, float scale, float log_sum, float mean,
                      int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = exponential(scores[i] * scale - log_sum);
    gradient[i] = scores[i] * (gradient[i] - mean) * scale;
  }
}

float dot(const float* a, const float* b, int64_t count) {
  return sum(count, [=](int64_t i) { return a[i] * b[i]; });
}

template <class Element>
constexpr TypedRowKernels<Element> kTyped{gelu, gelu_gradient, log_sum_exp, loss_gradient};

}  // namespace

const RowKernels DEEPSHARD_ROWS{
    kTyped<float>, kTyped<Bf16Bits>, log_softmax, log_softmax_gradient, norm, norm_gradient,
    softmax,       softmax_gradient, dot};

}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays)
