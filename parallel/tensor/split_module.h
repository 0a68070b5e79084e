#pragma once

#include <deepshard/common/api.h>
#include <deepshard/model_view/shard_spec_provider.h>
#include <torch/nn/module.h>

#include <array>
#include <map>

namespace deepshard::parallel {

/// The base of tensor-parallel layers. It tells the engine which tensors are shards.
class DEEPSHARD_API SplitModule : public torch::nn::Module, public ShardSpecProvider {
 public:
  explicit SplitModule(Group group) : group_(std::move(group)) {}

  const Group& group() const final { return group_; }
  bool is_split(const std::string& name) const final { return splits_.contains(name); }
  std::shared_ptr<Router> router() const override { return nullptr; }

  /// Returns this rank's shard of a full value for the split tensor `name`, for loading weights.
  at::Tensor shard(const std::string& name, const at::Tensor& full) const;
  /// Returns the full shape of the split tensor `name`.
  const std::vector<int64_t>& full_sizes(const std::string& name) const;

 protected:
  /// These register and return a copy of this rank's shard of `full`.
  at::Tensor register_split(const std::string& name, const at::Tensor& full, Split split,
                            bool requires_grad = true);
  at::Tensor register_split_buffer(const std::string& name, const at::Tensor& full, Split split);

  /// Collective. Throws Error unless all ranks pass the same tensor. A tensor that needs a gradient
  /// is compared only on the first call in train mode and the first in eval mode.
  void require_replicated(const at::Tensor& input);

 private:
  at::Tensor declare(const std::string& name, const at::Tensor& full, Split split);
  const ShardSpec& split_shape(const std::string& name) const final;

  Group group_;
  std::map<std::string, ShardSpec> splits_;
  std::array<bool, 2> compared_{};
};

}  // namespace deepshard::parallel
