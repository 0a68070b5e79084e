#pragma once

#include <deepshard/config_schemas/config.h>

namespace deepshard::precision {

/// Keeps the loss scale, which stops fp16 gradients from underflowing. It follows DeepSpeed's rules
/// for ZeRO.
class LossScaler {
 public:
  explicit LossScaler(const LossScaleConfig& config);

  double scale() const { return scale_; }
  bool is_dynamic() const { return config_.fixed == 0; }

  /// Adjusts the scale after an optimizer step. Returns false for an overflow that no lower scale
  /// can cure.
  bool update(bool overflow);

  struct State {
    double scale;
    int64_t patience;  ///< what is left of the hysteresis
    int64_t clean;     ///< steps since the last overflow
  };
  State state() const { return {scale_, patience_, clean_}; }
  /// Restores the state of a dynamic scale. A fixed scale stays as the config says.
  void restore(const State& state);

 private:
  LossScaleConfig config_;
  double scale_;
  int64_t patience_;
  int64_t clean_ = 0;
};

}  // namespace deepshard::precision
