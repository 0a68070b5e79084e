#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace deepshard::device {

/// Checks whose verdicts stay on an accelerator, so that the host need not wait for it. Their owner
/// lets no update apply after one has failed, and reports that a step later.
class DeferredAsserts {
 public:
  struct Check {
    at::Tensor failed;                          ///< flat booleans
    std::function<std::string(size_t)> reason;  ///< for one of them
  };

  void add(const at::Tensor& failed, std::function<std::string(size_t)> reason);
  void add(const at::Tensor& failed, std::string reason);
  std::vector<Check> take();

 private:
  std::mutex mutex_;
  std::vector<Check> checks_;
};

/// While one lives, this thread may leave its checks to `checks`, unless that is null.
class DeferredAssertsGuard {
 public:
  explicit DeferredAssertsGuard(std::shared_ptr<DeferredAsserts> checks);
  ~DeferredAssertsGuard();
  DeferredAssertsGuard(const DeferredAssertsGuard&) = delete;
  DeferredAssertsGuard& operator=(const DeferredAssertsGuard&) = delete;

  static const std::shared_ptr<DeferredAsserts>& current();

 private:
  std::shared_ptr<DeferredAsserts> outer_;
};

/// Null if a check of tensors there is to be made at once.
DeferredAsserts* deferred_asserts(at::Device where);

}  // namespace deepshard::device
