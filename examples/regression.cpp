// A plain LibTorch model, trained by an embedded engine. Run it alone or under mpirun:
//   deepshard_example examples/regression.json
#include <deepshard/deepshard.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

struct Net : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    // Activation checkpointing: the hidden activations are recomputed in backward, not stored.
    const auto features = [](torch::nn::Linear layer, const torch::Tensor& in) {
      return layer(in).tanh().square();
    };
    return out(deepshard::checkpoint(features, hidden, x));
  }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(4, 64));
  torch::nn::Linear out = register_module("out", torch::nn::Linear(64, 1));
};

void train(const char* config) {
  const auto model = std::make_shared<Net>();
  deepshard::Engine engine(model, config, {.log = deepshard::log_to_stderr});
  torch::manual_seed(engine.mesh().data().rank());  // each rank draws its own samples
  const auto loss_of = [&](const torch::Tensor& x, const torch::Tensor& y) {
    return torch::mse_loss(model->forward(x), y);
  };
  for (int batch = 0; batch < 400; ++batch) {
    const torch::Tensor x = torch::randn({engine.config().batch.micro, 4});
    engine.backward(engine.forward(loss_of, x, x.sin().sum(1, true)));
    engine.step();
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? argv[1] : "examples/regression.json");
    return 0;
  } catch (const std::exception& fault) {
    std::cerr << fault.what() << '\n';
    return 1;
  }
}
