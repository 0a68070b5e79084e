#pragma once

#include <deepshard/zero/grads/grad_reducer.h>
#include <deepshard/zero/optim/loaded_lr.h>
#include <deepshard/zero/optim/optimizer_factory.h>

namespace deepshard::zero {

/// The program's torch::optim optimizer, working on this rank's part of each weight.
class ClientOptimizer {
 public:
  /// Throws Error if parts would not give the result of whole weights.
  ClientOptimizer(const FlatParams& params, const OptimizerFactory& factory);

  torch::optim::Optimizer& get() const { return *optimizer_; }
  /// Of its first group.
  double rate() const;
  /// Keeps the ratios that the groups' rates had at the start.
  void set_rate(double rate);

  /// LoadedLr::undo_repeated_decay, for each group.
  bool undo_repeated_decay();

  void update(const GradReducer& gradients, const std::vector<bool>& used, double gradient_scale);

 private:
  friend class ClientOptimizerState;

  struct Part {
    size_t param;
    Range range;  ///< within the bucket's owned range
    at::Tensor parameter;
  };

  at::Tensor shaped(const Part& part, const at::Tensor& owned) const;

  const FlatParams& flat_;
  bool full_;  // no weight is divided
  std::vector<Part> parts_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  std::vector<double> first_rates_;
  std::vector<LoadedLr> loaded_rates_;  // until the next update
};

}  // namespace deepshard::zero
