#pragma once

#include <deepshard/common/trace.h>
#include <deepshard/engine/setup.h>
#include <deepshard/zero/params/flat_params.h>

#include <array>
#include <chrono>

namespace deepshard::engine {

enum class Phase { forward, backward, update, verify, save, load };
inline constexpr std::array<std::string_view, 6> kPhaseNames{"forward", "backward", "update",
                                                             "verify",  "save",     "load"};

/// The engine's log lines: `steps_per_print`, `wall_clock_breakdown`, and warnings during training.
class Reporter {
 public:
  Reporter(const Config& config, Log log);

  /// With `wall_clock_breakdown`, phases wait for it, or they would time only the queueing.
  void follow(at::Device where) { device_ = where; }

  void begin(Phase phase);
  void end(Phase phase);
  void count_regions(int64_t regions) { regions_ += regions; }
  void log_lines(const std::vector<std::string>& lines) const;
  /// Collective. After a few updates, warns once of the trainable weights that none has reached.
  void note_used(const zero::FlatParams& params, const std::vector<bool>& used);
  void report(const Update& update);

 private:
  using Clock = std::chrono::steady_clock;
  struct Timer {
    int depth = 0;
    Clock::time_point start;
    Clock::duration total{};
    std::unique_ptr<TraceSpan> span;
  };

  const Config& config_;
  Log log_;
  at::Device device_ = at::kCPU;
  std::array<Timer, kPhaseNames.size()> timers_{};
  int64_t regions_ = 0;
  bool has_reported_ = false;
  std::vector<bool> ever_used_;
  int updates_watched_ = 0;
};

}  // namespace deepshard::engine
