#pragma once

#include <deepshard/common/api.h>
#include <deepshard/monitors/update.h>

#include <memory>

namespace deepshard {

namespace engine {
class PendingStep;
}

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
