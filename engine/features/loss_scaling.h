#pragma once

#include <deepshard/engine/features/feature.h>
#include <deepshard/precision/loss_scaler.h>

namespace deepshard::engine {

/// Manages the loss scale of fp16. Without fp16, its factor is 1 and it does nothing.
class LossScaling final : public Feature {
 public:
  LossScaling(const Config& config, at::Device where);

  /// Returns the factor by which backward multiplies the loss. As in DeepSpeed, the scale applies
  /// to the mean over the micro-batches.
  double factor() const { return scaler_ ? scaler_->scale() / accumulation_ : 1; }
  double scale() const { return scaler_ ? scaler_->scale() : 1; }

  bool needs_host_sync() const override { return scaler_.has_value(); }
  void after_reduce(Step& step) override;
  void after_update(const Step& step) override;
  void save_state(checkpoints::StateDict& state) const override;
  void load_state(const checkpoints::LoadedState& state) override;

 private:
  std::optional<precision::LossScaler> scaler_;
  double accumulation_;
};

}  // namespace deepshard::engine
