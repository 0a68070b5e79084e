#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/zero/shard_spec.h>
#include <torch/nn/module.h>

#include <string>
#include <vector>

namespace deepshard::zero {

struct NamedTensor {
  std::vector<std::string> names;  ///< several if it is tied
  at::Tensor tensor;
  at::ScalarType type;  ///< what the config asks it to become
  bool split;           ///< a shard, which differs between the ranks of the tensor group
  ShardSpec full{};     ///< if it is one
  const Group* tied_group =
      nullptr;  ///< a rank of each pipeline stage that has it, if there are several

  const std::string& name() const { return names.front(); }
};

/// A model's distinct tensors, in the order of their registration.
struct ParamList {
  std::vector<NamedTensor> params;     ///< those that are trained, or could be
  std::vector<NamedTensor> constants;  ///< frozen weights that no bucket could hold
  std::vector<NamedTensor> buffers;

  at::Device device = at::kCPU;  ///< of `params`

  /// One line for each, to compare between ranks.
  std::string describe() const;
};

/// As they are now, with the constants among the weights.
ParamList list_tensors(const torch::nn::Module& model, const PrecisionConfig& precision,
                       const Group& tensor_group);

/// Throws Error for a model that flat buffers would train wrongly. `otherwise` is the device of a
/// model with nothing to train.
ParamList list_params(const torch::nn::Module& model, const PrecisionConfig& precision,
                      const Group& tensor_group, std::optional<at::Device> otherwise);

}  // namespace deepshard::zero
