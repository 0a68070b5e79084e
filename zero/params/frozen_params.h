#pragma once

#include <deepshard/device/deferred_asserts.h>
#include <deepshard/torch_ext/versions.h>
#include <deepshard/zero/gather/gatherer.h>

#include <set>

namespace deepshard::zero {

/// Tracks the parameters that only the application changes, such as a teacher's or a codebook's. It
/// reads a sample of each, so that it also sees edits through `.data()`, and the host never waits
/// for it.
class FrozenParams {
 public:
  /// `narrowed` names the parameters that the engine has cast to 16 bits.
  FrozenParams(const FlatParams& params, ParamGatherer& gatherer, std::set<std::string> narrowed);

  /// Collective. Runs in each optimizer step, and adds deferred asserts. One fails for a parameter
  /// that differs between the ranks. Another fails for a narrowed parameter that has been edited in
  /// two steps: a single edit costs one rounding, as the cast did, but a moving average would lose
  /// most of its changes.
  void check(const std::vector<bool>& used, device::DeferredAsserts& checks);

  /// Takes the current values as the baseline, so that they do not count as edits.
  void forget() { tracked_params_.clear(); }

 private:
  bool take_edit(size_t param);
  at::Tensor digests() const;

  const FlatParams& flat_;
  ParamGatherer& gatherer_;
  std::set<std::string> narrowed_;
  std::vector<size_t> tracked_params_;  // in the last step
  // These are indexed by parameter.
  std::vector<torch_ext::VersionStamp> stamps_;
  std::vector<bool> has_trained_;
  at::Tensor digests_;
  at::Tensor edits_;
};

}  // namespace deepshard::zero
