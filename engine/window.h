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
};

/// The micro-batches since the last update.
class Window {
 public:
  /// Throws Error if the call may not follow the earlier ones.
  void check(std::optional<int64_t> count) const;
  void add_loss(const at::Tensor& loss, std::optional<int64_t> count);
  /// Throws Error if there has been no loss since the last call.
  void end_micro_batch();

  int64_t micro_batches() const { return micro_batches_; }
  bool has_open_micro_batch() const { return open_; }

  /// Collective. Completes the gradients, and starts a new window.
  Totals close(zero::Gradients& gradients, size_t weights, const Group& group);

 private:
  int64_t micro_batches_ = 0;
  bool open_ = false;
  std::optional<int64_t> count_;
  std::vector<std::pair<at::Tensor, double>> losses_;  // read late, so that no device has to wait
};

}  // namespace deepshard::engine
