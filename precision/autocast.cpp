#include <ATen/autocast_mode.h>
#include <deepshard/precision/autocast.h>
#include <deepshard/precision/casts.h>

namespace deepshard::precision {

std::optional<at::ScalarType> autocast_type(const PrecisionConfig& config, at::Device where) {
  if (!config.autocast) return std::nullopt;
  if (config.autocast_type) return scalar_type(*config.autocast_type);
  return where.is_cpu() ? at::kBFloat16 : at::kHalf;
}

AutocastGuard::AutocastGuard(std::optional<at::ScalarType> type, at::Device where)
    : device_(where.type()) {
  if (!type) return;
  before_.emplace(at::autocast::is_autocast_enabled(device_),
                  at::autocast::get_autocast_dtype(device_));
  at::autocast::set_autocast_dtype(device_, *type);
  at::autocast::set_autocast_enabled(device_, true);
}

AutocastGuard::~AutocastGuard() {
  if (!before_) return;
  at::autocast::set_autocast_enabled(device_, before_->first);
  at::autocast::set_autocast_dtype(device_, before_->second);
}

}  // namespace deepshard::precision
