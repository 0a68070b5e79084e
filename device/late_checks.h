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
class LateChecks {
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
class LateCheckScope {
 public:
  explicit LateCheckScope(std::shared_ptr<LateChecks> checks);
  ~LateCheckScope();
  LateCheckScope(const LateCheckScope&) = delete;
  LateCheckScope& operator=(const LateCheckScope&) = delete;

  static const std::shared_ptr<LateChecks>& current();

 private:
  std::shared_ptr<LateChecks> outer_;
};

/// Null if a check of tensors there is to be made at once.
LateChecks* late_checks(at::Device where);

}  // namespace deepshard::device
