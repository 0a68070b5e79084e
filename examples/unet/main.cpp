// Trains a U-Net twice, with and without recompute, and compares accuracy and memory:
//   deepshard_unet examples/unet/ds_config.json [STEPS]
//   mpirun -np 2 deepshard_unet examples/unet/ds_config_partitioned.json
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <malloc.h>

#include <fstream>

#include "unet.h"

namespace {

constexpr int64_t kSide = 128;
constexpr int64_t kClasses = 3;

struct Batch {
  torch::Tensor images;
  torch::Tensor labels;
};

/// Bright discs and dark squares under heavy noise, so that no single pixel tells its class.
Batch draw_shapes(int64_t count, const at::Generator& random) {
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

/// The process's peak since the last call.
int64_t take_peak_mib() {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kib;
  }
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;
  return kib / 1024;
}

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

  // The ranks of a tensor group must draw alike, and all others differently.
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
