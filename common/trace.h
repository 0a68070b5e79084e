#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

// What the process spends its time on, for monitors. Without a listener it costs one atomic read.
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

/// Hears of every span that ends while it lives, on that span's thread, one at a time.
class TraceListener {
 public:
  explicit TraceListener(std::function<void(const TraceEvent&)> hear);
  ~TraceListener();
  TraceListener(const TraceListener&) = delete;
  TraceListener& operator=(const TraceListener&) = delete;

 private:
  std::function<void(const TraceEvent&)> hear_;
};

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
