#pragma once

#include <deepshard/device/deferred_asserts.h>
#include <deepshard/engine/engine.h>
#include <deepshard/engine/model/sharded_model.h>
#include <deepshard/kernels/optimizer_math.h>
#include <deepshard/zero/grads/grad_reducer.h>

#include <optional>
#include <vector>

namespace deepshard::engine {

/// The statistics of a step that the host knows, over all ranks.
struct HostStats {
  double count;            ///< of the items, or else of the micro-batches
  double unit;             ///< undoes the factor that backward gave each item
  std::vector<bool> used;  ///< by parameter
  bool edited;             ///< whether the application has edited a parameter on any rank
  at::Tensor local_loss;   ///< this rank's sum, as a double on the device
  int64_t local_passes;    ///< of this rank, without those whose count was 0

  int64_t micro_batches;  ///< of each rank

  bool is_mean;  ///< as BackwardOptions::scale_wrt_gas

  /// Returns the divisor that turns the summed gradient into the mean.
  double divisor() const { return count / unit; }
};

/// The statistics of a step that only the devices know, over all ranks. Each is a scalar double on
/// the device.
struct DeviceStats {
  at::Tensor loss;                                     ///< the sum
  at::Tensor squares;                                  ///< of the summed gradient
  at::Tensor faults;                                   ///< the number of failed deferred asserts
  std::vector<device::DeferredAsserts::Check> checks;  ///< this rank's
};

/// Collective. Computes a step's statistics on the device, after GradAccumulator::reduce. It also
/// gives tensor-parallel replicas the same gradient.
DeviceStats measure(const HostStats& totals, const zero::GradReducer& gradients,
                    const zero::FlatParams& params, device::DeferredAsserts& checks);

/// Tracks the accumulation window: the micro-batches since the last optimizer step.
class GradAccumulator {
 public:
  /// Throws Error if a backward pass with these options may not follow the earlier ones.
  void check(const BackwardOptions& options) const;
  /// Starts a window, before its first loss. Backward multiplies each loss by `loss_factor`. If
  /// gradients pass through fp16, this is collective, and chooses a unit that keeps their sum in
  /// range.
  void start(double loss_factor, bool through_fp16, const BackwardOptions& options,
             const Mesh& mesh);
  torch_ext::BackwardPass::Factors add_loss(const at::Tensor& loss, std::optional<int64_t> count);
  /// Ends a micro-batch. Throws Error if there has been no loss since the last call.
  void end_micro_batch();

  int64_t micro_batches() const { return micro_batches_; }
  bool has_open_micro_batch() const { return open_; }
  bool is_empty() const { return !open_ && micro_batches_ == 0; }

  /// Collective. Returns the divisor that turns the summed gradient so far into the mean.
  double divisor_so_far(const Group& data) const;

  /// Collective. Completes the gradients, and starts a new window.
  HostStats reduce(ShardedModel& model);

 private:
  /// Returns how many items or micro-batches this rank's mean is over.
  int64_t local_count() const;

  int64_t micro_batches_ = 0;
  bool is_mean_ = true;  // over the micro-batches, rather than their sum
  bool open_ = false;
  int64_t passes_ = 0;
  std::optional<int64_t> count_;
  uint64_t digest_of_counts_ = 0;
  double loss_factor_ = 1;
  double unit_ = 1;                                    // the count whose factor is 1
  std::vector<std::pair<at::Tensor, double>> losses_;  // each with its weight
};

}  // namespace deepshard::engine
