#pragma once

#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/plain.h>
#include <deepshard/tests/support/ranks.h>

namespace deepshard::testing {

/// One model under an engine, and its twin under plain training on every rank's samples. The
/// engine's is on the test device, and the twin on the CPU.
class Twins {
 public:
  /// Ranks start the engine's model from different values; the twin has rank 0's.
  Twins(const NetMaker& make, const Settings& settings, const Options& options = quiet());

  /// One backward of both, in which rank r has sizes[r] new samples. Returns the sum of the ranks'
  /// losses, each weighted by its size if `counted`.
  double backward(const std::vector<int64_t>& sizes, bool counted = false);

  /// A forward of both on the same samples on every rank, which only changes buffers.
  void forward(const at::Tensor& x);

  /// Updates the twin, and expects the engine's statistics, parameters and buffers to agree with
  /// it.
  void expect_update(const StepResult& update, double loss_sum, double divisor);

  /// Complete optimizer steps, as the config describes them.
  void train(int updates);

  const std::shared_ptr<Net> net;
  const std::shared_ptr<Net> twin;
  Engine engine;
  PlainTrainer plain;

 private:
  at::Tensor twin_loss(int rank, const at::Tensor& x);
  void use_buffers_of(int rank);

  std::vector<at::Tensor> start_;
  uint64_t batches_ = 0;
  std::vector<std::vector<at::Tensor>> buffers_;  // the twin's for each rank, within a step
};

/// The setting that puts "optimizer" or "param" into the scratch folder.
inline std::string offload_to_disk(const std::string& what, const Scratch& scratch) {
  return "zero_optimization.offload_" + what + "=" +
         Json{{"device", "nvme"}, {"nvme_path", scratch / ""}}.dump();
}

}  // namespace deepshard::testing
