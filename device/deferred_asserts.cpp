#include <deepshard/device/deferred_asserts.h>

namespace deepshard::device {
namespace {

thread_local std::shared_ptr<DeferredAsserts> active_checks;

}  // namespace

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

DeferredAssertsGuard::DeferredAssertsGuard(std::shared_ptr<DeferredAsserts> checks)
    : outer_(std::exchange(active_checks, std::move(checks))) {}

DeferredAssertsGuard::~DeferredAssertsGuard() { active_checks = std::move(outer_); }

const std::shared_ptr<DeferredAsserts>& DeferredAssertsGuard::current() { return active_checks; }

DeferredAsserts* deferred_asserts(at::Device where) {
  return where.is_cpu() ? nullptr : active_checks.get();
}

}  // namespace deepshard::device
