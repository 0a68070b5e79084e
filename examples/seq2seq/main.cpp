// A GRU encoder and decoder learn to reverse sequences, at each ZeRO stage and in two precisions:
//   mpirun -np 3 deepshard_seq2seq examples/seq2seq/ds_config.json [STEPS]
#include <ATen/CPUGeneratorImpl.h>
#include <deepshard/deepshard.h>
#include <fmt/format.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/modules/rnn.h>

#include <chrono>

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int64_t kWords = 64;
constexpr int64_t kWidth = 64;
constexpr int64_t kLength = 40;

struct Seq2Seq : nn::Module {
  /// `source` is [length, samples], and the target is its reverse.
  Tensor loss(const Tensor& source) {
    const Tensor target = source.flip(0);
    Tensor state = std::get<1>(encoder(dropout(embedding(source))));
    Tensor previous = torch::zeros_like(source.slice(0, 0, 1));
    std::vector<Tensor> logits;
    for (int64_t i = 0; i < kLength; ++i) {
      Tensor output;
      std::tie(output, state) = decoder(dropout(embedding(previous)), state);
      logits.push_back(torch::linear(norm(output), embedding->weight) / 8);
      previous = target.slice(0, i, i + 1);
    }
    return torch::cross_entropy_loss(torch::cat(logits).flatten(0, 1).to(torch::kFloat),
                                     target.flatten());
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kWords, kWidth));
  nn::GRU encoder = register_module("encoder", nn::GRU(kWidth, kWidth));
  nn::GRU decoder = register_module("decoder", nn::GRU(kWidth, kWidth));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector<int64_t>{kWidth}));
  nn::Dropout dropout = register_module("dropout", nn::Dropout(0.1));
};

/// Returns random walks that climb by 1 or 2 at each step, so the best loss is ln 2, or less with a
/// good memory.
Tensor draw_walks(int64_t count, uint64_t seed) {
  const at::Generator random = at::detail::createCPUGenerator(seed);
  const Tensor start = torch::randint(kWords, {1, count}, random, torch::kLong);
  return (start + torch::randint(1, 3, {kLength, count}, random, torch::kLong).cumsum(0)) % kWords;
}

double validate(deepshard::Engine& engine, Seq2Seq& model) {
  const torch::NoGradGuard no_grad;
  model.eval();
  const Tensor loss = engine.forward(&Seq2Seq::loss, model, draw_walks(16, 0));
  model.train();
  return loss.item<double>();
}

void train(deepshard::ConfigSource config, int steps, int stage, bool mixed) {
  config.set(fmt::format("zero_optimization.stage={}", stage))
      .set(fmt::format("bf16.enabled={}", mixed));
  torch::manual_seed(1);
  const auto model = std::make_shared<Seq2Seq>();
  deepshard::Engine engine(model, config);
  const deepshard::Group& ranks = engine.mesh().data();
  torch::manual_seed(ranks.rank());

  double loss = 0;
  double validation = 0;
  std::chrono::duration<double, std::milli> time{};
  for (int step = 0; step < steps; ++step) {
    const Tensor source =
        draw_walks(engine.config().batch.micro, 1 + step * ranks.size() + ranks.rank());
    const auto start = std::chrono::steady_clock::now();
    engine.backward(engine.forward(&Seq2Seq::loss, model, source));
    if (const auto update = engine.step()) loss = update->loss;
    time += std::chrono::steady_clock::now() - start;
    if (step % 5 == 4 || step + 1 == steps) validation = validate(engine, *model);
  }

  using enum deepshard::MemoryKind;
  const deepshard::MemoryReport memory = engine.memory_report();
  const int64_t bytes = memory(weights).now + memory(gradients).now + memory(optimizer).now;
  if (ranks.rank() != 0) return;
  fmt::print("stage {} {}: loss {:.5f}, validation {:.5f}, {:4} KiB per rank, {:.1f} ms per step\n",
             stage, mixed ? "bf16" : "fp32", loss, validation, bytes / 1024, time.count() / steps);
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int steps = argc > 2 ? std::max(1, std::stoi(argv[2])) : 40;
    for (const bool mixed : {false, true}) {
      for (int stage = 0; stage <= 3; ++stage)
        train(argc > 1 ? argv[1] : "examples/seq2seq/ds_config.json", steps, stage, mixed);
    }
    return 0;
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "%s\n", fault.what());
    return 1;
  }
}
