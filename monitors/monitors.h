#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/common/log.h>
#include <deepshard/model_view/model_view.h>
#include <deepshard/monitors/comms_log.h>
#include <deepshard/monitors/flops_profile.h>
#include <deepshard/monitors/scalars.h>
#include <deepshard/monitors/timeline.h>
#include <deepshard/monitors/update.h>

namespace deepshard::monitors {

/// Runs the monitors that the config enables. A file that cannot be opened is an error. A file that
/// fails later causes a warning, and training continues without it.
class Monitors {
 public:
  /// Collective.
  Monitors(const Config& config, Group world, const ModelView& model, Log log);
  ~Monitors();
  Monitors(const Monitors&) = delete;
  Monitors& operator=(const Monitors&) = delete;

  /// Collective. Advances the FLOPs profile, the communication log and the timeline by a step.
  void end_step(int64_t step);
  void record(const Update& update, int64_t samples);
  void resume_after(int64_t samples);

 private:
  void advance_profile(int64_t step);
  void print(const std::vector<std::string>& lines) const;
  bool succeeds(const std::function<void()>& writing) const;

  const Config& config_;
  Group world_;
  const ModelView& model_;
  Log log_;
  int64_t steps_ = 0;  // of this process
  std::vector<std::unique_ptr<ScalarSink>> sinks_;
  std::unique_ptr<CommsLog> comms_;
  std::unique_ptr<Timeline> timeline_;
  std::unique_ptr<FlopsProfile> profile_;
};

}  // namespace deepshard::monitors
