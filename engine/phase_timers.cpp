#include <deepshard/device/streams.h>
#include <deepshard/engine/phase_timers.h>

#include <utility>

namespace deepshard::engine {

std::string_view phase_name(Phase phase) {
  constexpr std::array<std::string_view, 6> kNames{"forward", "backward", "update",
                                                   "verify",  "save",     "load"};
  return kNames[static_cast<size_t>(phase)];
}

void PhaseTimers::begin(Phase phase) {
  Timer& timer = timers_[static_cast<size_t>(phase)];
  if (timer.depth++ > 0) return;
  timer.start = Clock::now();
  timer.span = std::make_unique<TraceSpan>(TraceEvent::Kind::compute, phase_name(phase));
}

void PhaseTimers::end(Phase phase) {
  Timer& timer = timers_[static_cast<size_t>(phase)];
  if (--timer.depth > 0) return;
  if (synchronized_ && std::uncaught_exceptions() == 0) device::synchronize(*synchronized_);
  timer.total += Clock::now() - timer.start;
  timer.span.reset();
}

double PhaseTimers::take_milliseconds(Phase phase) {
  return std::chrono::duration<double, std::milli>(
             std::exchange(timers_[static_cast<size_t>(phase)].total, {}))
      .count();
}

}  // namespace deepshard::engine
