#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <string>

namespace deepshard::zero {

/// A client optimizer that keeps its state in another language, where `torch::optim` cannot see it.
class ExternalOptimizer : public torch::optim::Optimizer {
 public:
  using Optimizer::Optimizer;

  struct ParamState {
    int64_t steps = 0;
    std::map<std::string, at::Tensor> moments{};  ///< each shaped like the parameter
  };

  /// As ShardedOptimizer::family. With a family, the state is saved by parameter, and otherwise as
  /// an archive.
  virtual std::string_view family() const = 0;

  virtual ParamState state_of(const at::Tensor& param) const = 0;
  virtual void load_state_of(const at::Tensor& param, const ParamState& state) = 0;

  virtual std::string archive() const = 0;
  virtual void load_archive(const std::string& archive) = 0;
};

}  // namespace deepshard::zero
