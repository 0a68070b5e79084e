#pragma once

#include <c10/core/Device.h>
#include <deepshard/common/trace.h>

#include <array>
#include <chrono>
#include <memory>
#include <optional>

namespace deepshard::engine {

enum class Phase { forward, backward, update, verify, save, load };

std::string_view phase_name(Phase phase);

/// Times the engine's phases, for `wall_clock_breakdown` and the timeline. A phase may be
/// re-entered.
class PhaseTimers {
 public:
  /// If a device is given, each phase waits for it. Otherwise a GPU's phases would time only the
  /// queueing of its work.
  explicit PhaseTimers(std::optional<c10::Device> synchronized) : synchronized_(synchronized) {}

  void begin(Phase phase);
  void end(Phase phase);
  /// Returns the time spent in the phase since the last call.
  double take_milliseconds(Phase phase);

 private:
  using Clock = std::chrono::steady_clock;

  struct Timer {
    int depth = 0;
    Clock::time_point start;
    Clock::duration total{};
    std::unique_ptr<TraceSpan> span;
  };

  std::optional<c10::Device> synchronized_;
  std::array<Timer, 6> timers_{};
};

}  // namespace deepshard::engine
