#pragma once

#include <deepshard/parallel/pipeline/p2p_channel.h>
#include <deepshard/parallel/pipeline/stage_timers.h>

namespace deepshard::pipeline {

enum class Task {
  train,
  reference,  ///< as plain training would: a micro-batch at a time, and without recompute
  evaluate,
  predict
};

/// Describes a batch, as all stages have agreed on it.
struct Batch {
  std::span<const MicroBatch> micro;
  std::vector<std::optional<int64_t>> counts;  ///< the last stage's
  uint64_t seed;
};

/// The callbacks through which the engine runs a stage's forward and backward passes.
struct PassCallbacks {
  /// Runs the work in the scope of a forward pass.
  std::function<void(const std::function<void()>&)> forward;
  /// Moves the application's tensors to the device.
  std::function<Values(const Values&)> place;
  /// Runs backward from `root`, which is the loss on the last stage. On other stages it is a zero,
  /// or undefined.
  std::function<void(const at::Tensor& root, int64_t micro)> backward{};
  Group batch_norm_ranks{};  ///< whose samples BatchNorm takes together
};

/// Runs this rank's stage through its schedule.
class Runner {
 public:
  /// Collective. Creates the channels to the stages that this one communicates with.
  Runner(const Stage& stage, const torch::nn::Module& model, const PipelineConfig& config,
         Mesh mesh, const GroupOptions& options, at::Device where);

  /// Collective. Agrees on the batch's counts and seed. Throws AllRanksError if the ranks' calls do
  /// not match.
  Batch agree(Task task, std::span<const MicroBatch> micro);

  struct Result {
    /// On the last stage, this holds each micro-batch's loss, or its outputs when predicting.
    std::vector<Values> outputs;
    StageTimers times;
  };
  /// Collective. Runs one batch. If it throws, the caller must abort the groups.
  Result run(Task task, const Batch& batch, const PassCallbacks& passes);

  /// Returns the autograd leaf that all of this stage's received activations lead to.
  const at::Tensor& source() const { return source_; }

 private:
  class Run;
  struct Neighbour {
    std::unique_ptr<P2PChannel> out;
    std::unique_ptr<P2PChannel> in;
    std::vector<size_t> skips;
  };

  const std::vector<Action>& actions(Order order, int64_t micro_batches);

  const Stage& stage_;
  const torch::nn::Module& model_;
  const PipelineConfig& config_;
  Mesh mesh_;
  at::Device where_;
  at::Tensor source_;
  std::map<int, Neighbour> neighbours_;                                 // by stage
  std::map<Order, std::pair<int64_t, std::vector<Action>>> schedules_;  // the last of each order
  std::map<Task, int64_t> calls_;
};

}  // namespace deepshard::pipeline
