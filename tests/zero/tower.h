#pragma once

#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>
#include <deepshard/tests/support/usage.h>

namespace deepshard::testing {

/// Equal layers, whose parameters dwarf their activations.
struct Tower : Net {
  static constexpr int64_t kWidth = 256;
  static constexpr int64_t kLayers = 48;
  static constexpr int64_t kLayer = kWidth * kWidth;
  static constexpr double kElements = kLayers * kLayer;

  Tower() {
    for (int64_t i = 0; i < kLayers; ++i)
      register_parameter("w" + std::to_string(i), at::empty({kWidth, kWidth}, test_device()));
    // As in many models, a second pass sets the values.
    for (const at::Tensor& weight : parameters()) weight.detach().normal_(0, 1.0 / 16);
  }

  at::Tensor loss(const at::Tensor& x) override {
    at::Tensor h = x.repeat({1, 7}).slice(1, 0, kWidth);
    for (const at::Tensor& weight : parameters()) h = h.mm(weight).tanh();
    return h.to(at::kFloat).square().mean();
  }
};

struct TowerRun {
  explicit TowerRun(const Settings& settings)
      : engine([this](const Mesh&) { return tower = std::make_shared<Tower>(); },
               config_with(settings), quiet()) {}

  void train(int micro_batches) {
    for (int micro = 0; micro < micro_batches; ++micro) {
      engine.backward(engine.forward(&Net::loss, tower, samples(2, micro)));
      engine.step();
    }
  }

  std::shared_ptr<Tower> tower;
  Engine engine;
};

inline std::string zero_key(std::string_view name, int64_t value) {
  return fmt::format("zero_optimization.{}={}", name, value);
}

}  // namespace deepshard::testing
