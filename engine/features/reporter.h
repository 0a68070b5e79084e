#pragma once

#include <deepshard/activation/store/checkpoint_log.h>
#include <deepshard/engine/features/feature.h>
#include <deepshard/engine/phase_timers.h>

namespace deepshard::engine {

/// Logs the lines of `steps_per_print` and `wall_clock_breakdown`, and the warnings during
/// training.
class Reporter final : public Feature {
 public:
  Reporter(const Environment& environment, const zero::FlatParams& params, PhaseTimers& timers,
           const activation::CheckpointLog& checkpointing)
      : config_(environment.config),
        log_(environment.log),
        params_(params),
        timers_(timers),
        checkpointing_(checkpointing) {}

  bool needs_host_sync() const override { return config_.wall_clock_breakdown; }
  /// After the first few steps, warns once about the trainable parameters that got no gradient.
  void after_update(const Step& step) override;
  void on_commit(const Update& update, const checkpoints::Counters& counters) override;

 private:
  const Config& config_;
  Log log_;
  const zero::FlatParams& params_;
  PhaseTimers& timers_;
  const activation::CheckpointLog& checkpointing_;
  bool has_reported_ = false;
  std::vector<bool> ever_used_;
  int steps_watched_ = 0;
};

}  // namespace deepshard::engine
