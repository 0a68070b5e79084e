#pragma once

#include <deepshard/engine/features/feature.h>

namespace deepshard::engine {

/// Implements `deepshard.replica_check_interval`. At that interval, it checks that all copies of
/// each parameter have the same bits.
class ReplicaCheck final : public Feature {
 public:
  ReplicaCheck(int64_t interval, const zero::ParamChangeTracker& changes)
      : interval_(interval), changes_(changes) {}

  /// An asynchronous step is checked before its update, so that the device can still skip it.
  void after_reduce(Step& step) override {
    if (step.is_async) check(step);
  }
  void after_update(const Step& step) override {
    if (!step.is_async) check(step);
  }

 private:
  void check(const Step& step) const {
    if (step.counters.step % interval_ != 0) return;
    const device::DeferredAssertsGuard deferred(step.asserts);
    changes_.require_equal_replicas();
  }

  int64_t interval_;
  const zero::ParamChangeTracker& changes_;
};

}  // namespace deepshard::engine
