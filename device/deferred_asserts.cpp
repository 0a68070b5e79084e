#include <deepshard/device/deferred_asserts.h>

namespace deepshard::device {

void DeferredAsserts::add(const at::Tensor& failed, std::function<std::string(size_t)> reason) {
  const std::scoped_lock lock(mutex_);
  checks_.push_back({failed.flatten(), std::move(reason)});
}

void DeferredAsserts::add(const at::Tensor& failed, std::string reason) {
  add(failed, [text = std::move(reason)](size_t) { return text; });
}

std::vector<DeferredAsserts::Check> DeferredAsserts::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(checks_, {});
}

DeferredAsserts* deferred_asserts(at::Device where) {
  return where.is_cpu() ? nullptr : torch_ext::ExecutionContext::current().asserts.get();
}

}  // namespace deepshard::device
