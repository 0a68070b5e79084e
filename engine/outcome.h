#pragma once

#include <deepshard/device/late_checks.h>
#include <deepshard/device/streams.h>
#include <deepshard/engine/update.h>
#include <deepshard/engine/window.h>

namespace deepshard::engine {

/// An update's figures, on their way from the device to the host.
class Outcome {
 public:
  /// `known` lacks only what the measures decide. Starts the copy.
  Outcome(Update known, const device::GateRule& rule, const Measures& measures, Mesh mesh);

  // These wait for it, and throw Error if NCCL has failed.

  const Update& update();
  const device::Gate& gate();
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
  device::GateRule rule_;
  device::Gate gate_{};
  at::Tensor figures_;  // the loss, the squares, the faults and each check; undefined once read
  device::Mark copied_;
  std::vector<device::LateChecks::Check> checks_;
  std::optional<Mesh> mesh_;
  bool has_fault_ = false;
  std::string own_fault_;
};

}  // namespace deepshard::engine
