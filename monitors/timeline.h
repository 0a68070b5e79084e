#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/monitors/event_queue.h>
#include <deepshard/monitors/output_file.h>

#include <set>

namespace deepshard::monitors {

/// All ranks' spans in one file of the Trace Event format, which is valid after every update.
class Timeline {
 public:
  /// Collective.
  Timeline(const std::string& path, Group world);

  /// Collective. Only rank 0 writes, and only it can throw Error.
  void catch_up(int64_t step);

 private:
  Group world_;
  std::unique_ptr<OutputFile> file_;
  TraceEvent::Time origin_;
  std::set<int> named_threads_;
  EventQueue queue_;
};

}  // namespace deepshard::monitors
