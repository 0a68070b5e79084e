#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/model_view/placement.h>
#include <deepshard/model_view/shard_spec.h>

#include <string>
#include <vector>

namespace deepshard::zero {

struct NamedTensor {
  std::vector<std::string> names;  ///< several if it is tied
  at::Tensor tensor;
  at::ScalarType type;  ///< what the config asks it to become
  Placement placement{};
  ShardSpec shard{};  ///< if the placement is sharded
  bool uses_muon = false;

  const std::string& name() const { return names.front(); }
};

/// Lists a model's distinct tensors, in the order of their registration.
struct ParamList {
  std::vector<NamedTensor> params;     ///< those that are trained, or could be
  std::vector<NamedTensor> constants;  ///< frozen parameters that no bucket could hold
  std::vector<NamedTensor> buffers;

  at::Device device = at::kCPU;  ///< of `params`

  /// Returns one line for each tensor, to compare between ranks.
  std::string describe() const;
};

/// Lists the model's tensors as they are now, and leaves the constants in `params`.
ParamList list_tensors(const ModelView& model, const PrecisionConfig& precision, const Mesh& mesh);

/// Lists the model's tensors for training, with the constants set apart. Throws Error for a model
/// that flat buffers would train wrongly. `otherwise` is the device of a model with nothing to
/// train.
ParamList list_params(const ModelView& model, const PrecisionConfig& precision, const Mesh& mesh,
                      std::optional<at::Device> otherwise);

}  // namespace deepshard::zero
