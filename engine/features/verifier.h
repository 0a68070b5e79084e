#pragma once

#include <deepshard/engine/features/feature.h>
#include <deepshard/engine/features/plain_optimizer.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/engine/step/grad_accumulator.h>

namespace deepshard::engine {

/// Repeats the engine's work as plain training, and compares. Each part starts from the engine's
/// own result of the part before, so that rounding never adds up to a false alarm. All calls are
/// collective, and throw on all ranks.
class Verifier {
 public:
  /// Before the first step. `client` is what `own` has made for the engine; both may be null.
  Verifier(ShardedModel& model, const Config& config, const Features& features,
           const OptimizerFactory& own, const torch::optim::Optimizer* client);

  /// Runs one micro-batch, and leaves the model and the random generators as they were. `count` is
  /// its weight in the mean.
  void run_plain(const std::function<at::Tensor()>& loss_of, double count, double loss_scale);
  /// After the engine's forward of the same micro-batch.
  void check_forward(const at::Tensor& loss);
  // The parts of those two, for a pipeline's whole batch.

  /// Runs `work`, which makes the next two calls, and then undoes its effects likewise.
  void run_reference(const std::function<void()>& work);
  void plain_forward(const std::function<void()>& work) const;
  /// Backward also runs towards `source`, if that is defined.
  void plain_backward(const at::Tensor& loss, double count, double loss_scale,
                      const at::Tensor& source = {});
  /// Either loss may be undefined.
  void check_forward(const at::Tensor& loss, const at::Tensor& plain_loss);

  /// Before the update.
  void check_gradients(const HostStats& totals, const Update& update);
  /// After it, unless it was skipped.
  void check_update(const config::Hyperparams& rates);

 private:
  struct Plain {
    at::Tensor master;
    at::Tensor sum;       // of the plain gradients; undefined if there is none
    at::Tensor gradient;  // the engine's
    PlainOptimizer optimizer;
  };

  /// A buffer, or a weight that the plain pass has edited.
  struct Edited {
    std::string name;
    at::Tensor ours;
    at::Tensor plain;  // its values after that pass
  };

  Group sharers_of(size_t param) const;
  double full_norm(at::Tensor Plain::* gradient) const;
  /// By weight; undefined for dormant ones.
  std::vector<at::Tensor> assemble(
      const std::function<storage::OffloadedTensor(size_t bucket)>& owned) const;
  std::vector<at::Tensor> masters() const;
  std::vector<at::Tensor> plain_update(const config::Hyperparams& rates);
  void compare(const std::string& what, const at::Tensor& ours, const at::Tensor& plain,
               double allowed);
  void conclude();

  ShardedModel& model_;
  const Features& features_;
  const torch::optim::Optimizer* client_;
  const Config& config_;
  const zero::FlatParams& flat_;
  double tolerance_;
  std::vector<Plain> plains_;  // by weight
  std::shared_ptr<torch::optim::Optimizer> own_;
  std::vector<Edited> after_forward_;
  at::Tensor loss_;
  int64_t update_ = 1;
  std::string difference_;  // the first on this rank
};

}  // namespace deepshard::engine
