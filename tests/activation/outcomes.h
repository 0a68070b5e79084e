#pragma once

#include <ATen/ATen.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/ranks.h>

namespace deepshard::testing {

/// Calls a region's callable either directly or through `checkpoint`.
struct Caller {
  bool recompute;
  CheckpointOptions options{};

  template <class Callable, class... Args>
  auto operator()(const Callable& callable, const Args&... args) const {
    return recompute ? checkpoint(options, callable, args...)
                     : activation::call_with_copies(callable, args...);
  }
};

inline at::Tensor noise(at::IntArrayRef sizes) { return at::randn(sizes, test_device()); }

/// The gradients, the buffers and the next random draws.
inline std::vector<at::Tensor> traces_in(const torch::nn::Module& module) {
  std::vector<at::Tensor> traces = module.buffers();
  for (const at::Tensor& weight : module.parameters()) traces.push_back(weight.grad());
  traces.push_back(at::rand({4}));
  traces.push_back(noise({4}));
  return traces;
}

/// Whether `train(module, caller)` leaves the same bits with no, full and selective recomputation.
template <class Module, class Train>
Verdict recompute_changes_nothing(const Train& train) {
  const auto outcome = [&](const Caller& caller) {
    at::manual_seed(1);
    const auto module = std::make_shared<Module>();
    module->to(test_device());
    train(module, caller);
    return traces_in(*module);
  };
  const std::vector<at::Tensor> expected = outcome({false});
  if (Verdict full = identical(outcome({true}), expected); !full) return full;
  return identical(outcome({true, {.selective = true}}), expected) << ", with selective recompute";
}

}  // namespace deepshard::testing
