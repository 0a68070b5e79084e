// Trains the U-Net as a pipeline, whose skip connections go straight to the stages that use them:
//   mpirun -np 2 deepshard_unet_pipeline examples/unet/ds_config_pipeline.json [STEPS]
#include <fmt/format.h>

#include "shapes.h"
#include "unet.h"

namespace {

using torch::Tensor;
using unet::Block;

std::shared_ptr<deepshard::Pipeline> make_unet(int64_t width, int levels) {
  auto layers = std::make_shared<deepshard::Pipeline>();
  for (int level = 0; level < levels; ++level) {
    layers->add(
        fmt::format("down.{}", level),
        [=] { return std::make_shared<Block>(Block::Way::down, level == 0 ? 1 : width, width); },
        [](Block& block, const Tensor& x) {
          const unet::State skip_and_pooled = block.forward({x});
          return std::pair(skip_and_pooled[1], skip_and_pooled[0]);  // the last result is stashed
        },
        {.stash = {std::to_string(level)}});
  }
  for (int level = levels - 1; level >= 0; --level) {
    layers->add(
        fmt::format("up.{}", level),
        [=] { return std::make_shared<Block>(Block::Way::up, 2 * width, width); },
        [](Block& block, const Tensor& x, const Tensor& skip) { return block.forward({skip, x}); },
        {.pop = {std::to_string(level)}});
  }
  layers->add("head", [=] { return torch::nn::Conv2d(width, unet::kClasses, 1); });
  layers->set_loss([](const Tensor& scores, const Tensor& labels) {
    return torch::cross_entropy_loss(scores, labels);
  });
  return layers;
}

std::vector<deepshard::MicroBatch> draw(int64_t count, int64_t size, const at::Generator& random) {
  std::vector<deepshard::MicroBatch> all;
  while (std::ssize(all) < count) {
    const auto [images, labels] = unet::draw_shapes(size, random);
    all.push_back({{images}, {labels}});
  }
  return all;
}

void train(const char* config, int steps) {
  torch::manual_seed(1);
  const auto layers = make_unet(16, 6);
  layers->set_sample(draw(1, 2, at::detail::createCPUGenerator(0)).front());
  deepshard::Engine engine(layers, config, {.log = deepshard::log_to_stderr});

  // The stages of one pipeline must see the same samples, and other pipelines different ones.
  const deepshard::Mesh& mesh = engine.mesh();
  torch::manual_seed(mesh.data().rank() + 1);
  const at::Generator random = at::detail::createCPUGenerator(mesh.data().rank() + 1);
  const deepshard::BatchSizes& sizes = engine.config().batch;
  for (int step = 0; step < steps; ++step)
    engine.train_batch(draw(sizes.accumulation, sizes.micro, random));

  const std::string report = engine.pipeline_report().to_string();
  const auto unseen = draw(4, sizes.micro, random);
  const double loss = engine.eval_batch(unseen);
  const auto scores = engine.predict_batch(unseen);
  if (mesh.world().rank() + 1 < mesh.world().size()) return;
  double accuracy = 0;
  for (size_t i = 0; i < unseen.size(); ++i)
    accuracy +=
        scores[i][0].argmax(1).eq(unseen[i].targets[0]).to(torch::kDouble).mean().item<double>();
  fmt::print("{}\nloss {:.4f}, accuracy {:.1f}%\n", report, loss,
             100 * accuracy / static_cast<double>(unseen.size()));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: deepshard_unet_pipeline CONFIG [STEPS]");
  train(argv[1], argc > 2 ? std::stoi(argv[2]) : 40);
} catch (const std::exception& fault) {
  std::fprintf(stderr, "%s\n", fault.what());
  return 1;
}
