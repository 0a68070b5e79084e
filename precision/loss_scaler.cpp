#include <deepshard/precision/loss_scaler.h>

#include <algorithm>
#include <cmath>

namespace deepshard::precision {

LossScaler::LossScaler(const LossScaleConfig& config)
    : config_(config),
      scale_(is_dynamic() ? std::exp2(config.initial_power) : config.fixed),
      patience_(config.hysteresis) {}

void LossScaler::restore(const State& state) {
  if (!is_dynamic()) return;
  scale_ = state.scale;
  patience_ = state.patience;
  clean_ = state.clean;
}

bool LossScaler::update(bool overflow) {
  if (!is_dynamic()) return true;
  if (overflow) {
    clean_ = 0;
    if (patience_ > 1) {
      --patience_;
      return true;
    }
    if (scale_ <= config_.minimum) return false;
    scale_ = std::max(scale_ / 2, config_.minimum);
    return true;
  }
  const bool doubles = clean_ > 0 && clean_ % config_.window == 0;
  ++clean_;
  if (doubles) scale_ *= 2;
  if (doubles || config_.consecutive_hysteresis) patience_ = config_.hysteresis;
  return true;
}

}  // namespace deepshard::precision
