#pragma once

#include <deepshard/torch_ext/dispatch_mode.h>

#include <optional>

namespace deepshard::zero {

class ParamGatherer;

/// While one lives, this thread's operators can read the sharded weights of every engine in the
/// process, since one model's loss may depend on another. Without any such weights it does nothing.
class GatherGuard {
 public:
  /// `transient`: no backward will follow.
  GatherGuard(ParamGatherer& own, bool transient);
  ~GatherGuard();
  GatherGuard(const GatherGuard&) = delete;
  GatherGuard& operator=(const GatherGuard&) = delete;

  /// After a pass that has not thrown. Collective if the ranks have negotiated in it.
  void finish() const;

  static void register_param(const c10::Storage& storage, ParamGatherer& gatherer, size_t bucket);
  static void unregister(const ParamGatherer& gatherer);

 private:
  std::optional<torch_ext::DispatchModeGuard> mode_guard_;
};

}  // namespace deepshard::zero
