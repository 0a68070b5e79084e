#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <span>
#include <vector>

namespace deepshard::activation {

/// The train/eval modes and the buffers of some modules and all their descendants.
class ModuleSnapshot {
 public:
  explicit ModuleSnapshot(std::span<torch::nn::Module* const> roots);

  /// Runs `work` with those modes and with copies of those buffers, so that it sees what the first
  /// pass saw and repeats no update of running statistics.
  void revisit(const std::function<void()>& work) const;

 private:
  struct Mode {
    torch::nn::Module* module;
    bool training;
  };
  struct Buffer {
    at::Tensor live;
    at::Tensor before;
  };

  void add(torch::nn::Module& module);

  std::vector<Mode> modes_;  // parents first, because `train` reaches descendants
  std::vector<Buffer> buffers_;
};

}  // namespace deepshard::activation
