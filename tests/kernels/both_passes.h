#pragma once

#include <ATen/ATen.h>
#include <deepshard/kernels/cpu/processor.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/tests/support/expect.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>

namespace deepshard::kernels::cpu {

using at::Tensor;
using testing::close;
using testing::identical;
using Tensors = std::vector<Tensor>;
using Layer = std::function<Tensor(const Tensors&)>;

inline torch_ext::CpuOptions our_layers(int threads = 1) {
  return {.matrix_library =
              supported_gemms().empty() ? MatrixLibrary::libtorch : MatrixLibrary::builtin,
          .fused_kernels = true,
          .threads = threads};
}

/// Draws whole numbers, both ends included.
struct Dice {
  int64_t operator()(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random()) % (high - low + 1);
  }
  std::mt19937 random;
};

/// Returns the result, and then the inputs' gradients. With `twice`, they are the gradients of a
/// penalty on the first ones. Every call draws the same random numbers.
inline Tensors both_passes(const Layer& layer, Tensors inputs, const torch_ext::CpuOptions& forward,
                           const torch_ext::CpuOptions& backward, bool twice = false) {
  for (Tensor& input : inputs) input = input.detach().requires_grad_();
  at::manual_seed(inputs[0].numel());
  const Tensor result = [&] {
    const CpuOptionsGuard scope(forward);
    return layer(inputs);
  }();
  const Tensor given =
      at::arange(result.numel(), at::kDouble).sin().to(at::kBFloat16).view(result.sizes());
  const CpuOptionsGuard scope(backward);
  Tensors all = torch::autograd::grad({result}, inputs, {given.to(result.dtype())}, twice, twice);
  if (twice) {
    Tensor penalty = result.square().sum();
    for (const Tensor& gradient : all) penalty = penalty + gradient.square().sum();
    all = torch::autograd::grad({penalty}, inputs);
  }
  all.insert(all.begin(), result.detach());
  return all;
}

inline Tensors in_fp64(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.to(at::kDouble);
  return tensors;
}

inline void expect_close(const Tensors& found, const Tensors& expected, double tolerance) {
  for (size_t i = 0; i < found.size(); ++i)
    EXPECT_TRUE(close(found[i], expected[i], tolerance)) << "tensor " << i;
}

/// Holds our kernels to LibTorch's own in fp64. Unless the call `is_ours`, it is passed on to
/// LibTorch, whose sums depend on the threads.
inline void expect_plain_results(const Layer& layer, const Tensors& inputs, double tolerance = 1e-5,
                                 bool is_ours = true) {
  const Tensors expected = both_passes(layer, in_fp64(inputs), {}, {});
  const Tensors ours = both_passes(layer, inputs, our_layers(), our_layers());
  if (is_ours && !supported_row_kernels().empty()) {
    EXPECT_TRUE(identical(both_passes(layer, inputs, our_layers(3), our_layers(3)), ours));
  }
  expect_close(ours, expected, tolerance);
  // An application may call backward outside the engine.
  expect_close(both_passes(layer, inputs, our_layers(), {}), expected, tolerance);
  expect_close(both_passes(layer, inputs, {}, our_layers()), expected, tolerance);
}

inline void expect_plain_second_gradients(const Layer& layer, const Tensors& inputs) {
  expect_close(both_passes(layer, inputs, our_layers(), our_layers(), true),
               both_passes(layer, in_fp64(inputs), {}, {}, true), 1e-4);
}

}  // namespace deepshard::kernels::cpu
