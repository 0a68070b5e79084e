#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/Generator.h>
#include <deepshard/device/late_checks.h>
#include <deepshard/device/linears.h>
#include <deepshard/device/tuning.h>

#include <functional>
#include <span>
#include <vector>

namespace deepshard::device {

/// What an operator's result depends on besides its arguments: the default random generators,
/// grad mode, autocast, FP8 with its scales, and tuning.
class AmbientState {
 public:
  /// Captures this thread's, with the generators of the CPU and of `devices`.
  explicit AmbientState(std::span<const at::Device> devices);

  /// Runs `work` under the captured state, then puts the present one back.
  void revisit(const std::function<void()>& work) const;

  const std::vector<at::Generator>& generators() const { return generators_; }

 private:
  at::ThreadLocalState thread_;
  Tuning tuning_ = current_tuning();
  std::shared_ptr<LateChecks> checks_ = LateCheckScope::current();
  std::shared_ptr<const LinearSubstitute> linears_ = LinearScope::current();
  std::vector<at::Generator> generators_;
  std::vector<at::Tensor> states_;
};

/// While one lives, autocast casts a weight anew at each use. Its cached casts outlive updates, and
/// those made without gradients cut the graph.
class FreshCasts {
 public:
  FreshCasts();
  ~FreshCasts();
  FreshCasts(const FreshCasts&) = delete;
  FreshCasts& operator=(const FreshCasts&) = delete;

 private:
  bool cached_before_;
};

/// Drops what autocast has cached on this thread.
void forget_casts();

}  // namespace deepshard::device
