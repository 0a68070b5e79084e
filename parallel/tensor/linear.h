#pragma once

#include <deepshard/common/api.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <torch/nn/pimpl.h>

namespace torch::nn {
class Linear;
}

// Each is made from the plain layer, and keeps its own rank's shard of that layer's values.
namespace deepshard::parallel {

struct ColumnOptions {
  /// Return all features, replicated, rather than this rank's.
  bool gather_output = false;
  /// The output consists of so many equal pieces, such as queries, keys and values.
  int64_t pieces = 1;
};

/// Takes a replicated input, and computes this rank's share of the output features.
class DEEPSHARD_API ColumnLinearImpl : public SplitModule {
 public:
  ColumnLinearImpl(const torch::nn::Linear& whole, Group group, ColumnOptions options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;

 private:
  ColumnOptions options_;
};
TORCH_MODULE(ColumnLinear);

struct RowOptions {
  /// The input has all features, replicated, rather than this rank's.
  bool scatter_input = false;
};

/// Takes this rank's share of the input features, and returns the whole output, replicated.
class DEEPSHARD_API RowLinearImpl : public SplitModule {
 public:
  RowLinearImpl(const torch::nn::Linear& whole, Group group, RowOptions options = {});
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;  ///< replicated

 private:
  RowOptions options_;
};
TORCH_MODULE(RowLinear);

}  // namespace deepshard::parallel
