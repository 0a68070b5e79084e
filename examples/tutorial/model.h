// The model and the data that plain_loop.cpp and engine_loop.cpp share.
#pragma once

#include <torch/nn/modules/linear.h>

#include <cstdint>
#include <iomanip>
#include <iostream>

struct Net : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return out(hidden(in(x).tanh()).tanh()); }

  torch::nn::Linear in = register_module("in", torch::nn::Linear(4, 512));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(512, 512));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(512, 1));
};

struct Batch {
  torch::Tensor x;
  torch::Tensor y;
};

/// Returns the same 64 samples for a given step, in every process.
inline Batch batch_for(int64_t step) {
  torch::manual_seed(step);
  const torch::Tensor x = torch::randn({64, 4});
  return {x, x.sin().sum(1, true)};
}

inline void print_loss(int step, double loss) {
  std::cout << "step " << step << "  loss " << std::fixed << std::setprecision(4) << loss << '\n';
}
