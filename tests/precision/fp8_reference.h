#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

// FP8 from its definition, without LibTorch's 8-bit types.
namespace deepshard::testing {

struct ByteFormat {
  int mantissa_bits;
  int lowest_exponent;  ///< of a normal number
  float largest;

  float round(float value) const {
    const float held = std::clamp(value, -largest, largest);
    const int exponent = held == 0 ? lowest_exponent : std::max(std::ilogb(held), lowest_exponent);
    return std::ldexp(std::nearbyint(std::ldexp(held, mantissa_bits - exponent)),
                      exponent - mantissa_bits);
  }

  /// The values as a matmul sees them, in fp64. Without a scale, they fill the range.
  at::Tensor seen(const at::Tensor& values, float scale = 0) const {
    const at::Tensor copy = values.detach().to(at::kFloat).clone(at::MemoryFormat::Contiguous);
    if (scale == 0) scale = largest / copy.abs().max().item<float>();
    for (float& value : std::span(copy.mutable_data_ptr<float>(), copy.numel()))
      value = round(value * scale);
    return copy.to(at::kDouble) / scale;
  }
};

inline constexpr ByteFormat kE4m3{3, -6, 448};
inline constexpr ByteFormat kE5m2{2, -14, 57'344};

}  // namespace deepshard::testing
