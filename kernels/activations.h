#pragma once

#include <deepshard/kernels/elements.h>

#include <numbers>

// The CPU's kernels and the GPU's share these functions, and so give the same bits.
namespace deepshard::kernels {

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

struct Logistic {
  float value;
  float slope;
};

DEEPSHARD_ELEMENTWISE Logistic logistic(float x) {
  const float small = exponential(-__builtin_fabsf(x));
  const float large = 1 / (1 + small);
  return {x < 0 ? small * large : large, small * large * large};
}

/// A function's value, and its derivative.
struct Activated {
  float value;
  float slope;
};

struct Gelu {
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  static constexpr float kLinear = 1.59576912F;  // 2 * sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  DEEPSHARD_ELEMENTWISE static Activated of(float x) {
    const Logistic gate = logistic(x * __builtin_fmaf(kCubic, x * x, kLinear));
    const float inner = __builtin_fmaf(3 * kCubic, x * x, kLinear);
    return {x * gate.value, __builtin_fmaf(gate.slope * x, inner, gate.value)};
  }
};

struct Silu {
  DEEPSHARD_ELEMENTWISE static Activated of(float x) {
    const Logistic gate = logistic(x);
    return {x * gate.value, __builtin_fmaf(gate.slope, x, gate.value)};
  }
};

}  // namespace deepshard::kernels
