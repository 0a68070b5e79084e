#pragma once

#include <deepshard/models/attention.h>
#include <deepshard/models/layers.h>

namespace deepshard::models {

/// One transformer block. Its activations are [tokens, width]; only attention needs to know where
/// the examples end.
class DecoderBlock : public torch::nn::Module {
 public:
  /// `ranks` split the heads and the inner width.
  DecoderBlock(const DecoderConfig& c, int64_t index, const Group& ranks);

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

  // Any of the norms may be null.
  std::shared_ptr<Norm> before_attention_;
  std::shared_ptr<Attention> attention_;
  std::shared_ptr<Norm> after_attention_;
  std::shared_ptr<Norm> before_mlp_;
  std::shared_ptr<Mlp> mlp_;
  std::shared_ptr<Norm> after_mlp_;
  double dropout_;
};

}  // namespace deepshard::models
