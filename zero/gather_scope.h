#pragma once

#include <deepshard/device/operator_watch.h>

#include <optional>

namespace deepshard::zero {

class Gatherer;

/// While one lives, this thread's operators can read the sharded weights of every engine in the
/// process, since one model's loss may depend on another. Without any such weights it does nothing.
class GatherScope {
 public:
  /// `transient`: no backward will follow.
  GatherScope(Gatherer& own, bool transient);
  ~GatherScope();
  GatherScope(const GatherScope&) = delete;
  GatherScope& operator=(const GatherScope&) = delete;

  /// After a pass that has not thrown. Collective if the ranks have negotiated in it.
  void finish() const;

  static void enrol(const c10::Storage& storage, Gatherer& gatherer, size_t bucket);
  static void withdraw(const Gatherer& gatherer);

 private:
  std::optional<device::FirstWatcherScope> watching_;
};

}  // namespace deepshard::zero
