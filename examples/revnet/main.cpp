// Trains a RevNet and then its ResNet in mixed precision, and compares accuracy and memory:
//   deepshard_revnet examples/revnet/ds_config.json [STEPS]
#include <fmt/format.h>

#include "../peak_memory.h"
#include "../unet/shapes.h"
#include "nets.h"

namespace {

void train(const char* config, int steps, bool reversible) {
  take_peak_mib();
  torch::manual_seed(1);
  const auto model = std::make_shared<revnet::Net>(reversible, 16, 32, unet::kClasses);
  deepshard::Engine engine(model, config, {.log = deepshard::log_to_stderr});
  const auto scores_of = [&](const unet::Batch& batch) {
    return engine.forward(&revnet::Net::forward, model, batch.images).to(torch::kFloat);
  };

  const at::Generator random = at::detail::createCPUGenerator(engine.mesh().data().rank() + 1);
  for (int step = 0; step < steps; ++step) {
    const unet::Batch batch = unet::draw_shapes(engine.config().batch.micro, random);
    engine.backward(torch::cross_entropy_loss(scores_of(batch), batch.labels));
    engine.step();
  }
  const int64_t peak = take_peak_mib();

  const torch::NoGradGuard no_grad;
  model->eval();
  const unet::Batch unseen = unet::draw_shapes(8, at::detail::createCPUGenerator(0));
  const auto accuracy =
      scores_of(unseen).argmax(1).eq(unseen.labels).to(torch::kDouble).mean().item<double>();
  if (engine.mesh().world().rank() != 0) return;
  fmt::print("{}: accuracy {:.3f}, peak memory {} MiB{}\n", reversible ? "RevNet" : "ResNet",
             accuracy, peak,
             reversible ? fmt::format(", drift {:.1e}", model->couplings->drift()) : "");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: deepshard_revnet CONFIG [STEPS]");
  for (const bool reversible : {true, false})
    train(argv[1], argc > 2 ? std::stoi(argv[2]) : 60, reversible);
} catch (const std::exception& fault) {
  std::fprintf(stderr, "%s\n", fault.what());
  return 1;
}
