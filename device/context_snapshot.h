#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Generator.h>
#include <deepshard/device/cpu_options.h>
#include <deepshard/device/deferred_asserts.h>
#include <deepshard/device/linears.h>

#include <functional>
#include <span>
#include <vector>

namespace deepshard::device {

/// What an operator's result depends on besides its arguments: the default random generators,
/// grad mode, autocast, FP8 with its scales, and tuning.
class ContextSnapshot {
 public:
  /// Captures this thread's, with the generators of the CPU and of `devices`.
  explicit ContextSnapshot(std::span<const at::Device> devices);

  /// Runs `work` under the captured state, then puts the present one back.
  void run_with(const std::function<void()>& work) const;

  const std::vector<at::Generator>& generators() const { return generators_; }

 private:
  at::ThreadLocalState thread_;
  CpuOptions cpu_options_ = current_cpu_options();
  std::shared_ptr<DeferredAsserts> checks_ = DeferredAssertsGuard::current();
  std::shared_ptr<const LinearSubstitute> linears_ = LinearScope::current();
  std::vector<at::Generator> generators_;
  std::vector<at::Tensor> states_;
};

/// While one lives, autocast casts a weight anew at each use. Its cached casts outlive updates, and
/// those made without gradients cut the graph.
class NoAutocastCacheGuard {
 public:
  NoAutocastCacheGuard();
  ~NoAutocastCacheGuard();
  NoAutocastCacheGuard(const NoAutocastCacheGuard&) = delete;
  NoAutocastCacheGuard& operator=(const NoAutocastCacheGuard&) = delete;

 private:
  bool cached_before_;
};

/// Drops what autocast has cached on this thread.
void clear_autocast_cache();

}  // namespace deepshard::device
