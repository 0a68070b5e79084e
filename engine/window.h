#pragma once

#include <deepshard/zero/gradients.h>

#include <optional>
#include <vector>

namespace deepshard::engine {

/// An update's figures, over all ranks.
struct Totals {
  double count;    ///< of the items, or else of the micro-batches
  double divisor;  ///< turns the summed gradient into the mean
  double loss;
  double grad_norm;
  std::vector<bool> used;  ///< by weight
  bool edited;             ///< whether the program has changed a weight on some rank
};

/// The micro-batches since the last update.
class Window {
 public:
  /// Throws Error if the call may not follow the earlier ones.
  void check(std::optional<int64_t> count) const;
  /// Before the first loss. Backward starts from `loss_factor`. If gradients pass through fp16,
  /// this is collective, and chooses a unit that keeps their sum in range.
  void start(double loss_factor, bool through_fp16, std::optional<int64_t> count, const Mesh& mesh);
  device::BackwardPass::Factors add_loss(const at::Tensor& loss, std::optional<int64_t> count);
  /// Throws Error if there has been no loss since the last call.
  void end_micro_batch();

  int64_t micro_batches() const { return micro_batches_; }
  bool has_open_micro_batch() const { return open_; }
  bool is_empty() const { return !open_ && micro_batches_ == 0; }

  /// Collective. What turns the summed gradient so far into the mean.
  double divisor_so_far(const Group& data) const;

  /// Collective. Completes the gradients, and starts a new window.
  Totals close(zero::Gradients& gradients, const zero::FlatWeights& weights, bool edited);

 private:
  int64_t micro_batches_ = 0;
  bool open_ = false;
  std::optional<int64_t> count_;
  double loss_factor_ = 1;
  double unit_ = 1;                                    // the count whose factor is 1
  std::vector<std::pair<at::Tensor, double>> losses_;  // read late, so that no device has to wait
};

}  // namespace deepshard::engine
