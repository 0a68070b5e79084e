// Trains a U-Net twice, with and without activation checkpointing, to compare accuracy and memory:
//   deepshard_unet examples/unet/ds_config.json [STEPS]
//   mpirun -np 2 deepshard_unet examples/unet/ds_config_partitioned.json
#include <fmt/format.h>

#include "../peak_memory.h"
#include "shapes.h"
#include "unet.h"

namespace {

using unet::Batch;
using unet::draw_shapes;
using unet::kClasses;

double accuracy(deepshard::Engine& engine, unet::UNet& model) {
  const torch::NoGradGuard no_grad;
  model.eval();
  const Batch batch = draw_shapes(8, at::detail::createCPUGenerator(0));
  const torch::Tensor scores = engine.forward(&unet::UNet::forward, model, batch.images);
  return scores.argmax(1).eq(batch.labels).to(torch::kDouble).mean().item<double>();
}

void train(deepshard::ConfigSource config, int steps, bool recompute) {
  if (!recompute) config.set("activation_checkpointing=null");
  take_peak_mib();
  torch::manual_seed(1);
  const auto model = std::make_shared<unet::UNet>(16, kClasses, recompute);
  deepshard::Options options{.default_optimizer = R"({"type": "Adam", "params": {"lr": 0.01}})"};
  if (recompute) options.log = deepshard::log_to_stderr;  // once, as the notes would only repeat
  deepshard::Engine engine(model, config, options);

  // The ranks of a tensor-parallel group need the same seed, and other ranks different ones.
  const int seed = engine.mesh().data().rank() + 1;
  torch::manual_seed(seed);
  const at::Generator random = at::detail::createCPUGenerator(seed);
  for (int step = 0; step < steps; ++step) {
    const Batch batch = draw_shapes(engine.config().batch.micro, random);
    const torch::Tensor scores = engine.forward(&unet::UNet::forward, model, batch.images);
    engine.backward(torch::cross_entropy_loss(scores, batch.labels));
    engine.step();
  }
  const int64_t peak = take_peak_mib();
  if (engine.mesh().world().rank() != 0) return;
  fmt::print("{} checkpointing: accuracy {:.6f}, peak memory {} MiB\n",
             recompute ? "with" : "without", accuracy(engine, *model), peak);
  if (recompute) fmt::print("{}", engine.memory_report().to_string());
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int steps = argc > 2 ? std::stoi(argv[2]) : 60;
    for (const bool recompute : {true, false})
      train(argc > 1 ? argv[1] : "examples/unet/ds_config.json", steps, recompute);
    return 0;
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "%s\n", fault.what());
    return 1;
  }
}
