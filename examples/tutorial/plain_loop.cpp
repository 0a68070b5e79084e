// A training loop in plain LibTorch. docs/tutorials/convert-a-libtorch-loop.md turns it into
// engine_loop.cpp.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <iostream>

#include "model.h"

namespace {

void train() {
  torch::manual_seed(0);
  const auto model = std::make_shared<Net>();
  torch::optim::AdamW optimizer(model->parameters(),
                                torch::optim::AdamWOptions(1e-3).weight_decay(0.01));

  for (int step = 1; step <= 100; ++step) {
    const auto [x, y] = batch_for(step);
    optimizer.zero_grad();
    const torch::Tensor loss = torch::mse_loss(model->forward(x), y);
    loss.backward();
    torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
    optimizer.step();
    if (step % 25 == 0) print_loss(step, loss.item<double>());
  }
}

}  // namespace

int main() {
  try {
    train();
    return 0;
  } catch (const std::exception& fault) {
    std::cerr << fault.what() << '\n';
    return 1;
  }
}
