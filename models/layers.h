#pragma once

#include <deepshard/models/language_model.h>
#include <deepshard/parallel/tensor/linear.h>

namespace deepshard::models {

struct AttentionOptions {
  double dropout;
  double scale;
  const Group& ranks;  ///< the ranks that split the heads
};

/// Computes causal attention over [samples, heads, length, size], where several query heads may
/// share a key head. Returns [tokens, heads x size]. `cache` may be null.
at::Tensor attend(const at::Tensor& queries, at::Tensor keys, at::Tensor values,
                  const AttentionOptions& options, KVCache::Layer* cache);

/// Throws Error unless `inputs` is [samples, length] and fits into `positions` after `before`
/// earlier tokens.
void require_token_ids(const at::Tensor& inputs, int64_t before, int64_t positions);

/// Returns a matrix of normally distributed values with a mean of 0.
at::Tensor random_matrix(int64_t rows, int64_t columns, double deviation);

/// Makes a trainable linear layer with a random weight. Its bias, if it has one, starts at 0.
std::shared_ptr<parallel::ParallelLinear> random_linear(int64_t inputs, int64_t outputs,
                                                        double deviation, bool has_bias,
                                                        const Group& ranks,
                                                        parallel::ParallelLinear::Layout layout);

/// A LayerNorm or an RMSNorm over the last dimension.
struct Norm : torch::nn::Module {
  enum Kind { layer, rms };

  Norm(Kind kind, int64_t width, double its_epsilon);
  at::Tensor forward(const at::Tensor& x) const;

  at::Tensor weight;
  at::Tensor bias;  ///< only in a layer norm
  double epsilon;
};

/// Adds a learnt vector for each position, and then applies dropout.
struct PositionEmbedding : torch::nn::Module {
  PositionEmbedding(const at::Tensor& table, double its_dropout);
  /// `x` is [samples, length, width], from the position `first` on.
  at::Tensor forward(const at::Tensor& x, int64_t first = 0) const;

  at::Tensor weight;
  double dropout;
};

}  // namespace deepshard::models
