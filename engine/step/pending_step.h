#pragma once

#include <deepshard/device/deferred_asserts.h>
#include <deepshard/device/streams.h>
#include <deepshard/engine/step/grad_accumulator.h>
#include <deepshard/engine/step_result.h>

namespace deepshard::engine {

/// An optimizer step's statistics, which may still be being copied from the device to the host.
class PendingStep {
 public:
  /// Starts the copy. `known` has all fields but those that follow from `stats`.
  PendingStep(Update known, const kernels::ClipOptions& clipping, const DeviceStats& stats,
              Mesh mesh);

  // The next four methods wait for the copy, and throw Error if NCCL has failed.

  const Update& update();
  const kernels::StepDecision& decision();
  /// Returns whether a deferred assert has failed on any rank. If so, the step was not applied.
  bool has_fault();
  /// Returns the message of the assert that failed on this rank, or an empty string.
  const std::string& local_fault();

  /// Releases the mesh, so that the ranks can shut down. A result that has not been read by now can
  /// no longer be read.
  void detach();

 private:
  void read();

  std::mutex mutex_;
  Update update_;
  kernels::ClipOptions clipping_;
  kernels::StepDecision decision_{};
  at::Tensor stats_;  // the loss, the squares, the faults and each check; undefined once read
  device::Event copied_;
  std::vector<device::DeferredAsserts::Check> checks_;
  std::optional<Mesh> mesh_;
  bool has_fault_ = false;
  std::string local_fault_;
};

}  // namespace deepshard::engine
