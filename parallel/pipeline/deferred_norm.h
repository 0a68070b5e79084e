#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <torch/nn/module.h>

#include <map>

namespace deepshard::pipeline {

/// Updates BatchNorm's running statistics once for the whole batch, rather than for each
/// micro-batch. This dispatch mode only observes the forward passes, so that recomputations see the
/// same calls. At the end, it overwrites the statistics that those passes wrote.
class DeferredNorms final : public torch_ext::DispatchMode {
 public:
  explicit DeferredNorms(const torch::nn::Module& model);

  /// Sets whether the next forward pass counts towards the statistics.
  DeferredNorms& for_pass(bool counts) {
    counts_ = counts;
    return *this;
  }
  void dispatch(torch_ext::OperatorCall& call) override;
  /// Collective over `ranks`. Writes the running statistics from the samples of all those ranks.
  void commit(const Group& ranks);

 private:
  struct Norm {
    // The mean, the variance and the counter, each with its former value.
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    double momentum = 0;
    double count = 0;
    at::Tensor sum;  // these two are doubles
    at::Tensor squares;
  };

  std::map<const void*, at::Tensor> counters_;  // by running mean
  std::map<const void*, Norm> norms_;
  std::vector<const void*> order_;  // of their first use, which all ranks share
  bool counts_ = true;
};

}  // namespace deepshard::pipeline
