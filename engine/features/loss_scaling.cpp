#include <deepshard/comm/failure.h>
#include <deepshard/common/fail.h>
#include <deepshard/engine/features/loss_scaling.h>
#include <deepshard/precision/autocast.h>

#include <cmath>

namespace deepshard::engine {

LossScaling::LossScaling(const Config& config, at::Device where)
    : accumulation_(static_cast<double>(config.batch.accumulation)) {
  if (config.precision.fp16 || precision::autocast_type(config.precision, where) == at::kHalf)
    scaler_.emplace(config.precision.loss_scale);
}

void LossScaling::after_reduce(Step& step) {
  if (scaler_) step.loss_scale = scaler_->scale();
}

void LossScaling::after_update(const Step& step) {
  if (!scaler_ || step.totals.count == 0) return;
  if (scaler_->update(!std::isfinite(step.result->update().grad_norm))) return;
  fail<comm::AllRanksError>(
      "the gradient of step {} is not finite even at the lowest loss scale, {}; lower the learning "
      "rate, or use bf16",
      step.counters.step, scaler_->scale());
}

void LossScaling::save_state(checkpoints::StateDict& state) const {
  if (!scaler_ || !scaler_->is_dynamic()) return;
  const auto [scale, patience, clean] = scaler_->state();
  state.counters.loss_scale = scale;
  state.counters.scale_patience = patience;
  state.counters.scale_clean_steps = clean;
}

void LossScaling::load_state(const checkpoints::LoadedState& state) {
  const checkpoints::Counters& saved = state.counters;
  if (state.resumes && scaler_ && saved.loss_scale > 0)
    scaler_->restore({saved.loss_scale, saved.scale_patience, saved.scale_clean_steps});
}

}  // namespace deepshard::engine
