#include <deepshard/common/trace.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <vector>

namespace deepshard {
namespace {

struct TraceListeners {
  std::atomic<bool> present;
  std::mutex mutex;
  std::vector<const std::function<void(const TraceEvent&)>*> callbacks;
};

TraceListeners& trace_listeners() {
  static auto* const all = new TraceListeners;  // engines may outlive static objects
  return *all;
}

}  // namespace

TraceListener::TraceListener(std::function<void(const TraceEvent&)> on_event)
    : on_event_(std::move(on_event)) {
  const std::scoped_lock lock(trace_listeners().mutex);
  trace_listeners().callbacks.push_back(&on_event_);
  trace_listeners().present = true;
}

TraceListener::~TraceListener() {
  const std::scoped_lock lock(trace_listeners().mutex);
  std::erase(trace_listeners().callbacks, &on_event_);
  trace_listeners().present = !trace_listeners().callbacks.empty();
}

TraceSpan::TraceSpan(TraceEvent::Kind kind, std::string_view name, int64_t bytes,
                     std::string_view detail) {
  if (trace_listeners().present)
    event_ = {kind, name, std::string(detail), bytes, TraceEvent::Time::clock::now(), {}, gettid()};
}

TraceSpan::~TraceSpan() {
  if (event_.name.empty()) return;
  event_.end = TraceEvent::Time::clock::now();
  const std::scoped_lock lock(trace_listeners().mutex);
  for (const auto* on_event : trace_listeners().callbacks) (*on_event)(event_);
}

}  // namespace deepshard
