#pragma once

#include <ATen/ATen.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {

/// A parameter whose gradient the test dictates.
struct Probe {
  explicit Probe(const Settings& settings, double start = 0)
      : weight(model->register_parameter("weight", at::full({100}, start, test_device()))),
        engine(model, config_with(settings), quiet()) {}

  StepResult feed(const at::Tensor& gradient) {
    engine.backward(
        engine.forward([&] { return (weight.to(at::kFloat) * gradient.to(test_device())).sum(); }));
    return engine.step();
  }
  StepResult feed(double gradient) { return feed(at::full({}, gradient)); }

  at::Tensor value() {
    at::Tensor copy;
    engine.with_whole_weights([&] { copy = weight.detach().clone(); });
    return copy;
  }
  Verdict is(double expected) { return close(value(), at::full({100}, expected), 0); }

  std::shared_ptr<torch::nn::Module> model = std::make_shared<torch::nn::Module>();
  at::Tensor weight;
  Engine engine;
};

}  // namespace deepshard::testing
