#pragma once

// These are the functions and the reductions that the row kernels share.

#include <deepshard/kernels/activations.h>
#include <deepshard/kernels/cpu/rows/rows.h>

// NOLINTBEGIN(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
namespace deepshard::kernels::cpu {
namespace {

constexpr int64_t kLanes = 32;
constexpr float kInfinity = __builtin_inff();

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

DEEPSHARD_ELEMENTWISE float hyperbolic_tangent(float x) {
  // Near 0, the exponential would lose its digits to the subtraction.
  const float square = x * x;
  float series = 62.0F / 2835;
  series = __builtin_fmaf(series, square, -17.0F / 315);
  series = __builtin_fmaf(series, square, 2.0F / 15);
  series = __builtin_fmaf(series, square, -1.0F / 3);
  const float small = exponential(-2 * __builtin_fabsf(x));
  return square < 0.0625F ? __builtin_fmaf(series * square, x, x)
                          : __builtin_copysignf((1 - small) / (1 + small), x);
}

}  // namespace
}  // namespace deepshard::kernels::cpu
// NOLINTEND(modernize-avoid-c-arrays, misc-anonymous-namespace-in-header)
