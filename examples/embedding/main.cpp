// The smallest application that embeds deepshard. Run it alone or under mpirun.
#include <deepshard/deepshard.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

int main() try {
  torch::nn::Linear model(3, 1);
  model->to(deepshard::local_device());
  deepshard::Engine engine(model, deepshard::ConfigSource::from_text(R"({
    "train_batch_size": 32,
    "optimizer": {"type": "Adam", "params": {"lr": 0.05}},
    "zero_optimization": {"stage": 2}})"));

  const deepshard::Group& ranks = engine.mesh().data();
  torch::manual_seed(ranks.rank());  // each rank draws its own samples
  const auto loss_of = [&](auto x, auto y) { return torch::mse_loss(model(x), y); };
  deepshard::StepResult update;
  for (int step = 0; step < 200; ++step) {
    const torch::Tensor x = torch::randn({engine.config().batch.micro, 3});
    engine.backward(engine.forward(loss_of, x, x.sum(1, true) + 1));
    update = engine.step();
  }
  if (ranks.rank() == 0)
    std::cout << std::fixed << ranks.size() << " ranks, loss " << update->loss << '\n';
} catch (const std::exception& fault) {
  std::cerr << fault.what() << '\n';
  return 1;
}
