#pragma once

#include <deepshard/zero/gradients.h>

#include <optional>
#include <vector>

namespace deepshard::engine {

/// An update's figures, over all ranks.
struct Totals {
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
  /// Returns the factor for the loss's gradient. Collective if `narrow_range`, which says that
  /// gradients pass through fp16.
  double add_loss(const at::Tensor& loss, std::optional<int64_t> count, bool narrow_range,
                  const Group& group);
  /// Throws Error if there has been no loss since the last call.
  void end_micro_batch();

  int64_t micro_batches() const { return micro_batches_; }
  bool has_open_micro_batch() const { return open_; }

  /// Collective. Completes the gradients, and starts a new window.
  Totals close(zero::Gradients& gradients, const zero::FlatWeights& weights, const Mesh& mesh);

 private:
  int64_t micro_batches_ = 0;
  bool open_ = false;
  std::optional<int64_t> count_;
  double unit_ = 1;                                    // the count whose factor is 1
  std::vector<std::pair<at::Tensor, double>> losses_;  // read late, so that no device has to wait
};

}  // namespace deepshard::engine
