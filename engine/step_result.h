#pragma once

#include <deepshard/common/api.h>
#include <deepshard/monitors/update.h>

#include <memory>

namespace deepshard {

namespace engine {
class PendingStep;
}

/// The statistics of an optimizer step, or nothing if no step was taken. A GPU may still be running
/// the step, and reading the result waits for it. So keep the result until after the next step, or
/// read only the results that you log. Reading is not collective.
class DEEPSHARD_API StepResult {
 public:
  StepResult() = default;
  explicit StepResult(std::shared_ptr<engine::PendingStep> pending)
      : pending_(std::move(pending)) {}

  /// Returns whether an optimizer step was taken. This does not wait.
  explicit operator bool() const { return pending_ != nullptr; }
  /// These return the statistics. They throw Error if no step was taken, or if the step has failed.
  Update operator*() const;
  const Update* operator->() const;

 private:
  std::shared_ptr<engine::PendingStep> pending_;
};

}  // namespace deepshard
