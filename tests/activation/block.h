#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

namespace deepshard::testing {

/// A layer of 16 features with random draws and running statistics.
struct NoisyBlock : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return down(drop(norm(up(x)).tanh())); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(16, 128));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(128));
  torch::nn::Dropout drop = register_module("drop", torch::nn::Dropout(0.3));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(128, 16));
};

using BlockHandle = std::shared_ptr<NoisyBlock>;

}  // namespace deepshard::testing
