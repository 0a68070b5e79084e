#pragma once

#include <deepshard/device/deferred_asserts.h>
#include <deepshard/torch_ext/versions.h>
#include <deepshard/zero/gather/gatherer.h>

#include <set>

namespace deepshard::zero {

/// Follows the weights that only the program changes, such as a teacher's or a codebook's. It reads
/// a sample of each, so that it also sees edits through `.data()`, and the host never waits for it.
class FrozenParams {
 public:
  /// `narrowed` names the weights that the engine has cast to 16 bits.
  FrozenParams(const FlatParams& params, ParamGatherer& gatherer, std::set<std::string> narrowed);

  /// Collective, in each update. A check fails for a weight that differs between the ranks, and for
  /// a narrowed one that has been edited in two updates: one edit costs a rounding, as the cast
  /// did, but a moving average would lose most of its steps.
  void check(const std::vector<bool>& used, device::DeferredAsserts& checks);

  /// The present values do not count as edits.
  void forget() { followed_.clear(); }

 private:
  bool take_edit(size_t param);
  at::Tensor digests() const;

  const FlatParams& flat_;
  ParamGatherer& gatherer_;
  std::set<std::string> narrowed_;
  std::vector<size_t> followed_;  // in the last update
  // By weight:
  std::vector<torch_ext::VersionStamp> stamps_;
  std::vector<bool> has_trained_;
  at::Tensor digests_;
  at::Tensor edits_;
};

}  // namespace deepshard::zero
