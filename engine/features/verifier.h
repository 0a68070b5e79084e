#pragma once

#include <deepshard/engine/features/feature.h>
#include <deepshard/engine/features/plain_optimizer.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/engine/step/grad_accumulator.h>

namespace deepshard::engine {

/// Repeats the engine's work as plain training, and compares the results. Each comparison starts
/// from the engine's result of the one before, so that rounding never adds up to a false alarm. All
/// calls are collective, and throw on all ranks.
class Verifier {
 public:
  /// Create it before the first step. `client` is the optimizer that `make_client` has created for
  /// the engine. Both may be null.
  Verifier(ShardedModel& model, const Environment& environment, const Features& features,
           const OptimizerFactory& make_client, const torch::optim::Optimizer* client);

  /// Runs one micro-batch as plain training, and leaves the model and the random generators as they
  /// were. `count` is the micro-batch's weight in the mean.
  void run_plain(const std::function<at::Tensor()>& loss_of, double count, double loss_scale);
  /// Compares the loss and the buffers. Call it after the engine's forward pass of the same
  /// micro-batch.
  void check_forward(const at::Tensor& loss);

  // A pipeline runs a batch at a time, so it calls these parts of the two methods above.

  /// Runs `work`, which calls `plain_forward` and `plain_backward`, and then restores the model and
  /// the random generators.
  void run_reference(const std::function<void()>& work);
  void plain_forward(const std::function<void()>& work) const;
  /// Accumulates the plain gradients. It also differentiates with respect to `source`, if that is
  /// defined.
  void plain_backward(const at::Tensor& loss, double count, double loss_scale,
                      const at::Tensor& source = {});
  /// Compares the losses and the buffers. Either loss may be undefined.
  void check_forward(const at::Tensor& loss, const at::Tensor& plain_loss);

  /// Compares the gradients and their norm. Call it before the parameters are updated.
  void check_gradients(const HostStats& totals, const Update& update);
  /// Compares the updated parameters. Call it after the update, unless the step was skipped.
  void check_update(std::span<const OptimizerConfig> options);

 private:
  struct Plain {
    at::Tensor master;
    at::Tensor sum;       // of the plain gradients; undefined if there is none
    at::Tensor gradient;  // the engine's
    PlainOptimizer optimizer;
  };

  /// A buffer, or a parameter that the plain pass has edited.
  struct Edited {
    std::string name;
    at::Tensor ours;
    at::Tensor plain;  // its values after that pass
  };

  Group shard_group_of(size_t param) const;
  double update_tolerance(size_t param) const;
  double full_norm(at::Tensor Plain::* gradient) const;
  /// Gathers a full tensor for each parameter. It is undefined for a frozen parameter.
  std::vector<at::Tensor> assemble(
      const std::function<storage::OffloadedTensor(size_t bucket)>& owned) const;
  std::vector<at::Tensor> masters() const;
  std::vector<at::Tensor> plain_update(std::span<const OptimizerConfig> options);
  void compare(const std::string& what, const at::Tensor& ours, const at::Tensor& plain,
               double allowed);
  void conclude();

  ShardedModel& model_;
  const Features& features_;
  const torch::optim::Optimizer* client_;
  const Config& config_;
  const torch_ext::SequenceOptions& sequence_;
  const zero::FlatParams& flat_;
  double tolerance_;
  std::vector<Plain> plains_;  // by parameter
  std::shared_ptr<torch::optim::Optimizer> plain_client_;
  std::vector<Edited> after_forward_;
  at::Tensor loss_;
  int64_t step_ = 1;
  std::string difference_;  // the first on this rank
};

}  // namespace deepshard::engine
