#pragma once

#include <deepshard/device/deferred_asserts.h>
#include <deepshard/device/streams.h>
#include <deepshard/engine/step/grad_accumulator.h>
#include <deepshard/engine/step_result.h>

namespace deepshard::engine {

/// An update's figures, on their way from the device to the host.
class PendingStep {
 public:
  /// `known` lacks only what the measures decide. Starts the copy.
  PendingStep(Update known, const kernels::ClipOptions& rule, const DeviceStats& measures,
              Mesh mesh);

  // These wait for it, and throw Error if NCCL has failed.

  const Update& update();
  const kernels::StepDecision& decision();
  /// Whether a late check has failed on any rank. The update then has not applied.
  bool has_fault();
  /// Empty if none has on this rank.
  const std::string& own_fault();

  /// Lets go of the ranks, which may then part. It has been read, or never will be.
  void detach();

 private:
  void read();

  std::mutex mutex_;
  Update update_;
  kernels::ClipOptions rule_;
  kernels::StepDecision decision_{};
  at::Tensor figures_;  // the loss, the squares, the faults and each check; undefined once read
  device::Event copied_;
  std::vector<device::DeferredAsserts::Check> checks_;
  std::optional<Mesh> mesh_;
  bool has_fault_ = false;
  std::string own_fault_;
};

}  // namespace deepshard::engine
