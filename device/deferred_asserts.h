#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/torch_ext/execution_context.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace deepshard::device {

/// Collects asserts whose results stay on an accelerator, so that the host need not wait for it.
/// Once one has failed, their owner applies no optimizer step, and reports the failure a step
/// later.
class DeferredAsserts {
 public:
  struct Check {
    at::Tensor failed;                          ///< flat booleans
    std::function<std::string(size_t)> reason;  ///< the message for an index of `failed`
  };

  void add(const at::Tensor& failed, std::function<std::string(size_t)> reason);
  void add(const at::Tensor& failed, std::string reason);
  std::vector<Check> take();

 private:
  std::mutex mutex_;
  std::vector<Check> checks_;
};

/// Lets this thread defer its asserts to `checks` while it lives, unless that is null.
class DeferredAssertsGuard {
 public:
  explicit DeferredAssertsGuard(const std::shared_ptr<DeferredAsserts>& checks)
      : context_([&](torch_ext::ExecutionContext& context) { context.asserts = checks; }) {}

 private:
  torch_ext::ContextGuard context_;
};

/// Returns the collector for asserts on that device, or null if they must be checked at once.
DeferredAsserts* deferred_asserts(at::Device where);

}  // namespace deepshard::device
