#pragma once

#include <deepshard/common/api.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace deepshard {

namespace engine {
class PendingStep;
}

/// What one update did. It is the same on all ranks.
struct Update {
  int64_t step;                        ///< from 1, skipped updates included
  double loss;                         ///< the mean over the global batch, before the update
  double lr;                           ///< before any group's `lr_scale`
  double grad_norm;                    ///< before clipping
  bool skipped;                        ///< the gradient was not finite, or all counts were 0
  std::optional<double> loss_scale{};  ///< the one that it used, with fp16
  std::optional<double> gain{};        ///< AdaScale's, which `lr` includes
};

/// An Update, or none. A GPU may still be working on it, and reading it waits for that; so keep it
/// until after the next step, or read only those that you log. Any rank may read it alone.
class DEEPSHARD_API StepResult {
 public:
  StepResult() = default;
  explicit StepResult(std::shared_ptr<engine::PendingStep> outcome)
      : outcome_(std::move(outcome)) {}

  /// Whether there was an update. This does not wait.
  explicit operator bool() const { return outcome_ != nullptr; }
  /// These throw Error if there was none, or if it has failed.
  Update operator*() const;
  const Update* operator->() const;

 private:
  std::shared_ptr<engine::PendingStep> outcome_;
};

}  // namespace deepshard
