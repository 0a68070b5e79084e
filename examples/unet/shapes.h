#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

namespace unet {

inline constexpr int64_t kSide = 128;
inline constexpr int64_t kClasses = 3;

struct Batch {
  torch::Tensor images;
  torch::Tensor labels;
};

/// Draws bright discs and dark squares under heavy noise, so that no pixel alone shows its class.
inline Batch draw_shapes(int64_t count, const at::Generator& random) {
  const torch::Tensor axis = torch::linspace(0, 1, kSide);
  torch::Tensor labels = torch::zeros({count, kSide, kSide}, torch::kLong);
  for (int64_t shape = 0; shape < 12; ++shape) {
    const torch::Tensor place = torch::rand({3, count, 1, 1}, random);
    const torch::Tensor dx = (axis.view({1, -1}) - place[0]).abs();
    const torch::Tensor dy = (axis.view({-1, 1}) - place[1]).abs();
    const bool disc = shape < 4;
    const torch::Tensor radius = (disc ? 0.15 : 0.04) + 0.04 * place[2];
    labels.masked_fill_((disc ? dx.hypot(dy) : dx.maximum(dy)) < radius, disc ? 1 : 2);
  }
  const torch::Tensor brightness = torch::tensor({0.0, 1.0, -1.0}).index({labels});
  return {(brightness + 1.5 * torch::randn(labels.sizes(), random)).unsqueeze(1), labels};
}

}  // namespace unet
