#include <deepshard/device/late_checks.h>

namespace deepshard::device {
namespace {

thread_local std::shared_ptr<LateChecks> active_checks;

}  // namespace

void LateChecks::add(const at::Tensor& failed, std::function<std::string(size_t)> reason) {
  const std::scoped_lock lock(mutex_);
  checks_.push_back({failed.flatten(), std::move(reason)});
}

void LateChecks::add(const at::Tensor& failed, std::string reason) {
  add(failed, [text = std::move(reason)](size_t) { return text; });
}

std::vector<LateChecks::Check> LateChecks::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(checks_, {});
}

LateCheckScope::LateCheckScope(std::shared_ptr<LateChecks> checks)
    : outer_(std::exchange(active_checks, std::move(checks))) {}

LateCheckScope::~LateCheckScope() { active_checks = std::move(outer_); }

const std::shared_ptr<LateChecks>& LateCheckScope::current() { return active_checks; }

LateChecks* late_checks(at::Device where) { return where.is_cpu() ? nullptr : active_checks.get(); }

}  // namespace deepshard::device
