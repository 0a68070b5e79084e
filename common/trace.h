#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

// Spans tell the monitors what the process spends its time on. Without a listener, a span costs one
// atomic read.
namespace deepshard {

struct TraceEvent {
  enum class Kind { compute, communication, copy };
  using Time = std::chrono::steady_clock::time_point;

  Kind kind;
  std::string_view name;  ///< a literal
  std::string detail;
  int64_t bytes;
  Time begin;
  Time end;
  int thread;
};

/// Calls `on_event` for every span that ends during the listener's lifetime. The calls run on the
/// span's thread, one at a time.
class TraceListener {
 public:
  explicit TraceListener(std::function<void(const TraceEvent&)> on_event);
  ~TraceListener();
  TraceListener(const TraceListener&) = delete;
  TraceListener& operator=(const TraceListener&) = delete;

 private:
  std::function<void(const TraceEvent&)> on_event_;
};

/// Times a scope, and reports it to the listeners when it ends.
class TraceSpan {
 public:
  TraceSpan(TraceEvent::Kind kind, std::string_view name, int64_t bytes = 0,
            std::string_view detail = {});
  ~TraceSpan();
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;

 private:
  TraceEvent event_{};
};

}  // namespace deepshard
