#pragma once

#include <cmath>
#include <cstdint>

// This arithmetic on one element serves CPU and CUDA kernels alike. It is always inlined, so that
// units built for different instruction sets share no copy of it.
#ifdef __CUDACC__
#define DEEPSHARD_ELEMENTWISE __host__ __device__ __forceinline__
#else
#define DEEPSHARD_ELEMENTWISE [[gnu::always_inline]] inline
#endif

namespace deepshard::kernels {

using Bf16Bits = uint16_t;

template <class Element>
DEEPSHARD_ELEMENTWISE float widen(Element value) {
  return static_cast<float>(value);
}

template <>
DEEPSHARD_ELEMENTWISE float widen(Bf16Bits value) {
  return __builtin_bit_cast(float, uint32_t{value} << 16);
}

template <class Element>
DEEPSHARD_ELEMENTWISE Element narrow(float value) {
  return static_cast<Element>(value);
}

template <>
DEEPSHARD_ELEMENTWISE Bf16Bits narrow(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return static_cast<Bf16Bits>(is_nan ? 0x7FC0 : nearest_even);
}

/// Squares in a double, because the square of a large finite gradient overflows a float.
DEEPSHARD_ELEMENTWISE double square(double value) { return value * value; }

struct FloatMath {
  using Value = float;
  DEEPSHARD_ELEMENTWISE static float sqrt(float x) { return ::sqrtf(x); }
  DEEPSHARD_ELEMENTWISE static float sign(float x) {
    return (x > 0 ? 1.0F : 0.0F) - (x < 0 ? 1.0F : 0.0F);
  }
};

}  // namespace deepshard::kernels
