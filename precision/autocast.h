#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <deepshard/config_schemas/config.h>

namespace deepshard::precision {

/// Returns the type that `torch_autocast` casts to on this device, or nothing if it is off.
std::optional<at::ScalarType> autocast_type(const PrecisionConfig& config, at::Device where);

/// Turns autocast on for this thread while it lives. Without a type, it changes nothing.
class AutocastGuard {
 public:
  AutocastGuard(std::optional<at::ScalarType> type, at::Device where);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  at::DeviceType device_;
  std::optional<std::pair<bool, at::ScalarType>> before_;
};

}  // namespace deepshard::precision
