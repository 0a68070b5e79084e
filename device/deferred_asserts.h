#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/torch_ext/execution_context.h>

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
  explicit DeferredAssertsGuard(const std::shared_ptr<DeferredAsserts>& checks)
      : context_([&](torch_ext::ExecutionContext& context) { context.asserts = checks; }) {}

 private:
  torch_ext::ContextGuard context_;
};

/// Null if a check of tensors there is to be made at once.
DeferredAsserts* deferred_asserts(at::Device where);

}  // namespace deepshard::device
