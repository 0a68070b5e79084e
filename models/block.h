#pragma once

#include <deepshard/models/attention.h>
#include <deepshard/models/layers.h>
#include <deepshard/parallel/expert/mixture.h>

namespace deepshard::models {

/// One transformer block. Its activations are [tokens, width]; only attention needs to know where
/// the examples end.
class DecoderBlock : public torch::nn::Module {
 public:
  DecoderBlock(const DecoderConfig& c, int64_t index, const ModelGroups& groups);

  /// Runs the block. `ropes` has a `rope_table` for each of the config's rotary settings. `cache`
  /// is the block's KV cache, or null.
  at::Tensor run(at::Tensor x, const ExampleLayout& layout, const std::vector<at::Tensor>& ropes,
                 KVCache::Layer* cache) const;
  at::Tensor forward(at::Tensor x, const ExampleLayout& layout,
                     const std::vector<at::Tensor>& ropes) const {
    return run(std::move(x), layout, ropes, nullptr);
  }

 private:
  class Branch;
  class Attention;
  class Mlp;

  /// Runs the MLP or the experts. `real` is as ExampleLayout::real_tokens, and `token_ranks` are
  /// the tensor-parallel ranks that hold different tokens.
  at::Tensor feed_forward(const at::Tensor& x, const at::Tensor& real,
                          const Group& token_ranks) const;
  at::Tensor feed_forward_in_tiles(const at::Tensor& x, const ExampleLayout& layout) const;

  // Any of the norms may be null.
  std::shared_ptr<Norm> before_attention_;
  std::shared_ptr<Attention> attention_;
  std::shared_ptr<Norm> after_attention_;
  std::shared_ptr<Norm> before_mlp_;
  std::shared_ptr<Mlp> mlp_;  // null if there are experts
  std::shared_ptr<parallel::MixtureOfExpertsImpl> experts_;
  std::shared_ptr<Norm> after_mlp_;
  double dropout_;
  double jitter_;
  bool is_random_;  // in train mode
};

}  // namespace deepshard::models
