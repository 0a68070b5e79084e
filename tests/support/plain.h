#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/tests/support/nets.h>

#include <vector>

namespace deepshard::testing {

/// Single-process training with LibTorch's own clipping and optimizers (Lion, LAMB and Muon follow
/// their papers). It shares no arithmetic with the engine.
class PlainTrainer {
 public:
  PlainTrainer(const std::shared_ptr<Net>& net, const Config& config);

  /// Adds the gradient of `loss` to the fp32 sum.
  void backward(const at::Tensor& loss);

  /// Divides the sum by `divisor`, and applies it. Returns its norm before clipping.
  double update(double divisor);

 private:
  Config config_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> masters_;
  std::function<void()> step_;
};

}  // namespace deepshard::testing
