#pragma once

#include <deepshard/engine/setup.h>

#include <array>
#include <chrono>

namespace deepshard::engine {

enum class Phase { forward, backward, update };

/// The engine's log lines: `steps_per_print`, `wall_clock_breakdown`, and warnings during training.
class Reporter {
 public:
  Reporter(const Config& config, Log log);

  void begin(Phase phase);
  void end(Phase phase);
  void count_regions(int64_t regions) { regions_ += regions; }
  void relay(const std::vector<std::string>& lines) const;
  void report(const Update& update);

 private:
  using Clock = std::chrono::steady_clock;
  struct Timer {
    int depth = 0;
    Clock::time_point start;
    Clock::duration total{};
  };

  const Config& config_;
  Log log_;
  std::array<Timer, 3> timers_{};
  int64_t regions_ = 0;
};

}  // namespace deepshard::engine
