#pragma once

#include <deepshard/deepshard.h>
#include <torch/nn.h>

namespace revnet {

namespace nn = torch::nn;

inline nn::Sequential residual(int64_t width) {
  const auto convolution = [&] {
    return nn::Conv2d(nn::Conv2dOptions(width, width, 3).padding(1).bias(false));
  };
  const nn::Conv2d last = convolution();
  last->weight.detach().mul_(0.1);  // so that a deep stack starts near the identity
  nn::Sequential layers(nn::BatchNorm2d(width), nn::ReLU(), convolution(), nn::BatchNorm2d(width),
                        nn::ReLU(), last);
  return layers;
}

/// Scores each pixel's class. The RevNet and the ResNet have about the same number of parameters
/// and operations.
struct Net : nn::Module {
  static constexpr int64_t kStride = 4;

  Net(bool reversible, int64_t width, int depth, int64_t classes)
      : stem(register_module(
            "stem",
            nn::Conv2d(
                nn::Conv2dOptions(1, reversible ? 2 * width : width, kStride).stride(kStride)))),
        head(register_module("head", nn::Sequential(nn::BatchNorm2d(stem->options.out_channels()),
                                                    nn::Conv2d(stem->options.out_channels(),
                                                               classes * kStride * kStride, 1),
                                                    nn::PixelShuffle(kStride)))) {
    for (int i = 0; reversible && i < depth; i += 2)
      couplings->push_back(
          std::make_shared<deepshard::AdditiveCoupling>(residual(width), residual(width)));
    for (int i = 0; !reversible && i < depth; ++i)
      residuals.emplace_back(register_module("residual" + std::to_string(i), residual(width)));
  }

  torch::Tensor forward(const torch::Tensor& images) {
    torch::Tensor x = couplings->forward(stem(images));
    for (nn::Sequential& block : residuals) x = x + block->forward(x);
    return head->forward(x);
  }

  nn::Conv2d stem;
  nn::Sequential head;
  std::shared_ptr<deepshard::ReversibleSequence> couplings =
      register_module("couplings", std::make_shared<deepshard::ReversibleSequence>());
  std::vector<nn::Sequential> residuals;
};

}  // namespace revnet
