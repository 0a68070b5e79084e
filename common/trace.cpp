#include <deepshard/common/trace.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <vector>

namespace deepshard {
namespace {

struct Audience {
  std::atomic<bool> present;
  std::mutex mutex;
  std::vector<const std::function<void(const TraceEvent&)>*> members;
};

Audience& audience() {
  static auto* const all = new Audience;  // engines may outlive static objects
  return *all;
}

}  // namespace

TraceListener::TraceListener(std::function<void(const TraceEvent&)> hear) : hear_(std::move(hear)) {
  const std::scoped_lock lock(audience().mutex);
  audience().members.push_back(&hear_);
  audience().present = true;
}

TraceListener::~TraceListener() {
  const std::scoped_lock lock(audience().mutex);
  std::erase(audience().members, &hear_);
  audience().present = !audience().members.empty();
}

TraceSpan::TraceSpan(TraceEvent::Kind kind, std::string_view name, int64_t bytes,
                     std::string_view detail) {
  if (audience().present)
    event_ = {kind, name, std::string(detail), bytes, TraceEvent::Time::clock::now(), {}, gettid()};
}

TraceSpan::~TraceSpan() {
  if (event_.name.empty()) return;
  event_.end = TraceEvent::Time::clock::now();
  const std::scoped_lock lock(audience().mutex);
  for (const auto* hear : audience().members) (*hear)(event_);
}

}  // namespace deepshard
