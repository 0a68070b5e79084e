#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/monitors/event_queue.h>
#include <deepshard/monitors/output_file.h>

#include <set>

namespace deepshard::monitors {

/// Writes all ranks' spans to one file in the Trace Event format, which is valid after every step.
class Timeline {
 public:
  /// Collective.
  Timeline(const std::string& path, Group world);

  /// Collective. Writes the spans since the last call. Only rank 0 writes, and only it can throw
  /// Error.
  void flush(int64_t step);

 private:
  Group world_;
  std::unique_ptr<OutputFile> file_;
  TraceEvent::Time origin_;
  std::set<int> named_threads_;
  EventQueue queue_;
};

}  // namespace deepshard::monitors
