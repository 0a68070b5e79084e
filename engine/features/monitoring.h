#pragma once

#include <deepshard/engine/features/feature.h>
#include <deepshard/monitors/monitors.h>

namespace deepshard::engine {

/// Connects TensorBoard, the CSV files, the communication log, the timeline and the FLOPs profile
/// to the optimizer step.
class Monitoring final : public Feature {
 public:
  /// Collective.
  Monitoring(const Environment& environment, const ModelView& model)
      : monitors_(environment.config, environment.mesh.world(), model, environment.log),
        profiles_(environment.config.flops_profiler.enabled) {}

  bool needs_host_sync() const override { return profiles_; }
  void after_step(const Step& step) override { monitors_.end_step(step.counters.step); }
  void on_commit(const Update& update, const checkpoints::Counters& counters) override {
    monitors_.record(update, counters.samples);
  }
  void load_state(const checkpoints::LoadedState& state) override {
    if (state.resumes) monitors_.resume_after(state.counters.samples);
  }

 private:
  monitors::Monitors monitors_;
  bool profiles_;
};

}  // namespace deepshard::engine
