#pragma once

#include <deepshard/device/deferred_asserts.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/kernels/optimizer_math.h>
#include <deepshard/zero/grads/grad_reducer.h>

#include <optional>
#include <vector>

namespace deepshard::engine {

/// What the hosts know of an update, over all ranks.
struct HostStats {
  double count;            ///< of the items, or else of the micro-batches
  double unit;             ///< undoes the factor that backward gave each item
  std::vector<bool> used;  ///< by weight
  bool edited;             ///< whether the program has changed a weight on some rank
  at::Tensor own_loss;     ///< this rank's sum, as a double on the device
  int64_t own_passes;      ///< of this rank, without those whose count was 0

  int64_t micro_batches;  ///< of each rank

  /// Turns the summed gradient into the mean.
  double divisor() const { return count / unit; }
};

/// What only the devices know, over all ranks, as single doubles there.
struct DeviceStats {
  at::Tensor loss;                                     ///< the sum
  at::Tensor squares;                                  ///< of the summed gradient
  at::Tensor faults;                                   ///< how many late checks have failed
  std::vector<device::DeferredAsserts::Check> checks;  ///< this rank's
};

/// Collective, after GradAccumulator::reduce. It gives tensor-parallel replicas one gradient.
DeviceStats measure(const HostStats& totals, const zero::GradReducer& gradients,
                    const zero::FlatParams& params, device::DeferredAsserts& checks);

/// The micro-batches since the last update.
class GradAccumulator {
 public:
  /// Throws Error if the call may not follow the earlier ones.
  void check(std::optional<int64_t> count) const;
  /// Before the first loss. Backward starts from `loss_factor`. If gradients pass through fp16,
  /// this is collective, and chooses a unit that keeps their sum in range.
  void start(double loss_factor, bool through_fp16, std::optional<int64_t> count, const Mesh& mesh);
  torch_ext::BackwardPass::Factors add_loss(const at::Tensor& loss, std::optional<int64_t> count);
  /// Throws Error if there has been no loss since the last call.
  void end_micro_batch();

  int64_t micro_batches() const { return micro_batches_; }
  bool has_open_micro_batch() const { return open_; }
  bool is_empty() const { return !open_ && micro_batches_ == 0; }

  /// Collective. What turns the summed gradient so far into the mean.
  double divisor_so_far(const Group& data) const;

  /// Collective. Completes the gradients, and starts a new window.
  HostStats reduce(ShardedModel& model);

 private:
  int64_t micro_batches_ = 0;
  bool open_ = false;
  int64_t passes_ = 0;
  std::optional<int64_t> count_;
  double loss_factor_ = 1;
  double unit_ = 1;                                    // the count whose factor is 1
  std::vector<std::pair<at::Tensor, double>> losses_;  // each with its weight
};

}  // namespace deepshard::engine
