#pragma once

#include <deepshard/torch_ext/dispatch_mode.h>

#include <optional>

namespace deepshard::zero {

class ParamGatherer;

/// While one is alive, this thread's operators can read the sharded parameters of every engine in
/// the process, since one model's loss may depend on another. Without any such parameters it does
/// nothing.
class GatherGuard {
 public:
  /// `transient` says that no backward pass will follow.
  GatherGuard(ParamGatherer& gatherer, bool transient);
  ~GatherGuard();
  GatherGuard(const GatherGuard&) = delete;
  GatherGuard& operator=(const GatherGuard&) = delete;

  /// Ends a pass that has not thrown. It is collective if the ranks have negotiated in the pass
  /// (see ParamGatherer).
  void finish() const;

  static void register_param(const c10::Storage& storage, ParamGatherer& gatherer, size_t bucket);
  static void unregister(const ParamGatherer& gatherer);

 private:
  std::optional<torch_ext::DispatchModeGuard> mode_guard_;
};

}  // namespace deepshard::zero
