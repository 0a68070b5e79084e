#pragma once

#include <deepshard/engine/model/sharded_model.h>

namespace deepshard::engine {

/// Compares the engine's model with the same model in one piece.
///
/// Split layers draw other dropout masks, and in 16 bits they round differently enough to hide a
/// fault. So both models run in eval mode and in fp32, on LibTorch's kernels.
class UndividedModel {
 public:
  using Modules = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;

  /// `modules` make up the undivided model. Each comes with the start of its tensors' names.
  UndividedModel(ShardedModel& model, const Environment& environment, Modules modules);

  /// Collective. `whole_loss` runs the undivided model. `split_loss` runs the engine's, through the
  /// two functions below, and returns an undefined loss on all but a pipeline's last stage. Throws
  /// on all ranks if the losses or the gradients differ.
  void compare(const std::function<at::Tensor()>& whole_loss,
               const std::function<at::Tensor()>& split_loss);

  void run_split(const std::function<void()>& forward) const;
  /// It also differentiates with respect to `source`, if that is defined.
  void add_split_gradients(const at::Tensor& loss, const at::Tensor& source);

 private:
  void copy_values();
  std::string first_difference(const at::Tensor& whole_loss, const at::Tensor& split_loss);

  ShardedModel& model_;
  const Environment& environment_;
  Modules modules_;
  std::map<std::string, at::Tensor> whole_;  // the parameters and buffers
  std::vector<at::Tensor> split_gradients_;  // by parameter
};

}  // namespace deepshard::engine
