#pragma once

#include <deepshard/engine/setup.h>
#include <deepshard/zero/flat_weights.h>

#include <array>
#include <chrono>

namespace deepshard::engine {

enum class Phase { forward, backward, update, verify };

/// The engine's log lines: `steps_per_print`, `wall_clock_breakdown`, and warnings during training.
class Reporter {
 public:
  Reporter(const Config& config, Log log);

  void begin(Phase phase);
  void end(Phase phase);
  void count_regions(int64_t regions) { regions_ += regions; }
  void relay(const std::vector<std::string>& lines) const;
  /// After a few updates, warns once of the trainable weights that none has reached.
  void note_used(const zero::FlatWeights& weights, const std::vector<bool>& used);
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
  std::array<Timer, 4> timers_{};
  int64_t regions_ = 0;
  std::vector<bool> ever_used_;
  int updates_watched_ = 0;
};

}  // namespace deepshard::engine
