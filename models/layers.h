#pragma once

#include <deepshard/kernels/decoder_layers.h>
#include <deepshard/models/decoder_config.h>
#include <deepshard/parallel/tensor/linear.h>

namespace deepshard::models {

/// One of a block's linear layers, with LoRA's matrices if it is a target. It starts with a random
/// weight, and with a bias of 0.
class Projection : public parallel::ParallelLinear {
 public:
  /// `lora` is null unless the layer is a target.
  Projection(const DecoderConfig& c, const LinearShape& shape, const LoraConfig* lora,
             const Group& ranks);

  /// Returns this rank's part of LoRA's term for the matrix `input`, or nothing if the layer is not
  /// a target. It is meant as the layer's `addend`: a new adapter's term is so small that adding it
  /// to a result that has been rounded to bf16 would mostly leave that result as it is.
  /// With `is_local`, the input has only this rank's tokens, and the term those of the whole group.
  at::Tensor lora_term(const at::Tensor& input, bool is_local = false);

 private:
  /// Of LoRA's matrices, the one on the layer's split side is split too, and the other replicated.
  struct Replicated : torch::nn::Module {
    explicit Replicated(const at::Tensor& values) : weight(register_parameter("weight", values)) {}
    at::Tensor weight;
  };

  bool is_input_split_;
  std::shared_ptr<ParallelLinear> lora_split_;
  std::shared_ptr<Replicated> lora_replicated_;
  double lora_scale_ = 0;
  double lora_dropout_ = 0;
};

/// A LayerNorm or an RMSNorm over the last dimension.
struct Norm : torch::nn::Module {
  Norm(const DecoderConfig& c, int64_t width);
  /// If `x` differs between tensor-parallel ranks, then `ranks` names them.
  at::Tensor forward(const at::Tensor& x, const Group* ranks = nullptr) const;
  /// Returns `x + residual`, and its norm.
  kernels::Normed of_sum(const at::Tensor& x, const at::Tensor& residual, const Group* ranks) const;

  at::Tensor weight;
  at::Tensor bias;  ///< only in a layer norm
  NormKind kind;
  double epsilon;
};

/// An RMSNorm over features that tensor parallelism splits.
class SplitRmsNorm : public parallel::SplitModule {
 public:
  SplitRmsNorm(int64_t width, double epsilon, const Group& ranks);
  at::Tensor forward(const at::Tensor& x) const;

 private:
  at::Tensor weight_;
  double epsilon_;
};

/// Adds a learnt vector for each position, and then applies dropout.
struct PositionEmbedding : torch::nn::Module {
  PositionEmbedding(const at::Tensor& table, double its_dropout);
  /// `x` is [rows, length, width], and `positions` is [1, length].
  at::Tensor forward(const at::Tensor& x, const at::Tensor& positions) const;

  at::Tensor weight;
  double dropout;
};

}  // namespace deepshard::models
