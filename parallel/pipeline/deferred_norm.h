#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <torch/nn/module.h>

#include <map>

namespace deepshard::pipeline {

/// Gives BatchNorm's running statistics one update from a whole batch. It only watches the first
/// passes, so that replays see the same calls, and in the end replaces what they have written.
class DeferredNorms final : public torch_ext::DispatchMode {
 public:
  explicit DeferredNorms(const torch::nn::Module& model);

  /// A pass that does not count adds nothing.
  DeferredNorms& for_pass(bool counts) {
    counts_ = counts;
    return *this;
  }
  void dispatch(torch_ext::OperatorCall& call) override;
  /// The batch is that of all `ranks`, for which it is collective.
  void commit(const Group& ranks);

 private:
  struct Norm {
    std::vector<std::pair<at::Tensor, at::Tensor>>
        buffers;  // mean, variance and counter, and their former values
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
