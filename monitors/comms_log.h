#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/monitors/event_queue.h>

#include <map>

namespace deepshard::monitors {

/// Records the number, size and time of this rank's collectives.
class CommsLog {
 public:
  explicit CommsLog(const CommsLoggerConfig& config) : config_(config) {}

  /// Counts the collectives since the last call, and returns a line for each if the config is
  /// verbose.
  std::vector<std::string> flush();
  std::vector<std::string> summary() const;

 private:
  struct Tally {
    int64_t calls = 0;
    double seconds = 0;
  };

  const CommsLoggerConfig& config_;
  std::map<std::pair<std::string, int64_t>, Tally> tallies_;  // by name and bytes
  EventQueue queue_;
};

}  // namespace deepshard::monitors
