// The loop of plain_loop.cpp, on the engine. Run it alone or under mpirun:
//   engine_loop examples/tutorial/loop.json
#include <deepshard/deepshard.h>

#include <iostream>

#include "model.h"

namespace {

void train(const char* config) {
  torch::manual_seed(0);
  const auto model = std::make_shared<Net>();
  deepshard::Engine engine(model, config);

  const auto rank = engine.mesh().data().rank();
  const auto ranks = engine.mesh().data().size();
  const auto loss_of = [&](const torch::Tensor& x, const torch::Tensor& y) {
    return torch::mse_loss(model->forward(x), y);
  };

  for (int step = 1; step <= 100; ++step) {
    const auto [x, y] = batch_for(step);
    const torch::Tensor my_x = x.chunk(ranks)[rank];
    const torch::Tensor my_y = y.chunk(ranks)[rank];
    const torch::Tensor loss = engine.forward(loss_of, my_x, my_y);
    engine.backward(loss);
    const deepshard::StepResult result = engine.step();
    if (rank == 0 && step % 25 == 0) print_loss(step, result->loss);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? argv[1] : "examples/tutorial/loop.json");
    return 0;
  } catch (const std::exception& fault) {
    std::cerr << fault.what() << '\n';
    return 1;
  }
}
