#pragma once

#include <deepshard/common/api.h>
#include <deepshard/parallel/tensor/split_module.h>
#include <torch/nn/pimpl.h>

namespace torch::nn {
class Linear;
}

namespace deepshard::parallel {

/// The tensor-parallel linear layer, which acts as Megatron's ColumnParallelLinear or
/// RowParallelLinear. It is made from the full weight and bias, and keeps this rank's shard of
/// them.
class DEEPSHARD_API ParallelLinear : public SplitModule {
 public:
  struct Layout {
    enum Features { outputs, inputs };

    Features split;
    bool transposed = false;  ///< the weight is [inputs, outputs], as in GPT-2's files
    int64_t pieces = 1;       ///< as in ColumnOptions
    /// Gathers the output, or scatters the input, so that both are replicated.
    bool replicated_ends = false;
    std::vector<int64_t> sections{};  ///< as in Split; not with `replicated_ends`
  };

  /// `full_bias` may be undefined. Each parameter is frozen if the tensor that it comes from needs
  /// no gradient.
  ParallelLinear(const at::Tensor& full_weight, const at::Tensor& full_bias, Group group,
                 const Layout& layout);

  at::Tensor forward(const at::Tensor& input);
  /// Adds `addend`, if it is defined, to this rank's product before that is rounded. Both arguments
  /// are then matrices.
  at::Tensor forward_with_addend(const at::Tensor& input, const at::Tensor& addend);

  // These are the two halves of `forward` for split outputs. Where several such layers read one
  // input, one of them calls `share_input`, and all pass its result to `multiply`. Backward then
  // sums over the ranks only once.
  at::Tensor share_input(const at::Tensor& input);
  at::Tensor multiply(const at::Tensor& shared, const at::Tensor& addend = {}) const;

  /// Does `forward_with_addend` for split inputs, but returns only this rank's part of the rows.
  at::Tensor forward_scattered(const at::Tensor& input, const at::Tensor& addend) const;

  at::Tensor weight;
  at::Tensor bias;  ///< replicated if the inputs are split

 private:
  at::Tensor affine(const at::Tensor& input, const at::Tensor& shift) const;
  at::Tensor with_bias(const at::Tensor& input, const at::Tensor& addend) const;
  at::Tensor add_bias(const at::Tensor& product) const;

  Layout layout_;
};

struct ColumnOptions {
  /// Returns all output features, replicated, rather than this rank's shard.
  bool gather_output = false;
  /// The output consists of this many equal pieces, such as queries, keys and values.
  int64_t pieces = 1;
};

/// A column-parallel linear layer. It takes a replicated input, and computes this rank's shard of
/// the output features.
class DEEPSHARD_API ColumnLinearImpl : public ParallelLinear {
 public:
  ColumnLinearImpl(const torch::nn::Linear& full, Group group, ColumnOptions options = {});
};
TORCH_MODULE(ColumnLinear);

struct RowOptions {
  /// The input has all features, replicated, rather than this rank's shard.
  bool scatter_input = false;
};

/// A row-parallel linear layer. It takes this rank's shard of the input features, and returns the
/// full output, replicated.
class DEEPSHARD_API RowLinearImpl : public ParallelLinear {
 public:
  RowLinearImpl(const torch::nn::Linear& full, Group group, RowOptions options = {});
};
TORCH_MODULE(RowLinear);

}  // namespace deepshard::parallel
