#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>

// Ordinary LibTorch models, which know nothing of deepshard.
namespace deepshard::testing {

struct Net : torch::nn::Module {
  /// The mean over the samples, which are the rows of `x`.
  virtual at::Tensor loss(const at::Tensor& x) = 0;
};

inline constexpr int64_t kFeatures = 40;

using NetMaker = std::function<std::shared_ptr<Net>()>;

std::shared_ptr<Net> make_mlp();
/// An embedding that is also the head, registered under both names.
std::shared_ptr<Net> make_tied();
/// Parameters of 0, 1, 7 and 1,001 elements, a matrix, a scalar, a frozen one and one in fp64.
std::shared_ptr<Net> make_odd_sizes();
/// Channels-last convolution, BatchNorm and an LSTM.
std::shared_ptr<Net> make_stateful();
/// Each sample picks a branch, so ranks use different parameters. One is never used.
std::shared_ptr<Net> make_branching();

/// The same samples on every rank, whatever the state of the default generator.
at::Tensor samples(int64_t count, uint64_t seed);

}  // namespace deepshard::testing
