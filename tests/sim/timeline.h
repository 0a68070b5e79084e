#pragma once

#include <deepshard/tests/sim/sim.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>

namespace deepshard::testing::sim {

inline constexpr int kStreams = 32;

/// For each stream, how much of its work is known to come first.
using Clock = std::array<int64_t, kStreams>;

struct Event {
  int stream = 0;
  Clock clock{};
};

struct Access {
  const std::byte* begin;
  const std::byte* end;
  bool write;
};

/// A piece of work on a stream.
struct Launch {
  std::string what;
  Event end;

  /// Whether no stream or event orders the two, so that a GPU may run them at once.
  bool overlaps(const Launch& other) const {
    return end.clock[end.stream] > other.end.clock[end.stream] &&
           other.end.clock[other.end.stream] > end.clock[other.end.stream];
  }
};

/// The device's streams and memory.
class Timeline {
 public:
  static Timeline& instance();
  /// This thread's.
  static int& current_stream();

  void* allocate(size_t bytes, bool pinned);
  void release(void* memory);
  bool is_pinned(const void* address);

  /// Adds work to the current stream. With a `deferred` job, that runs once something waits for it.
  /// Without one, the stream catches up, and the caller then does the work.
  void issue(const std::string& what, std::span<const Access> accesses,
             std::function<void()> deferred = {});

  Event record(int stream);
  void wait(int stream, const Event& event);
  /// The host waits.
  void synchronize(const Event& event);
  void synchronize_device();
  /// The device catches up, but the host may not count on that for its order.
  bool is_done(const Event& event);

  /// The stream ends no further work until `resume`.
  void stall(int stream);
  void resume();
  void report(std::string fault);
  void start_recording();
  std::vector<Launch> stop_recording();
  int64_t highest_usage();
  /// The highest usage since the last call.
  int64_t take_recent_peak();

 private:
  friend std::vector<std::string> take_faults();
  friend Usage take_usage(bool);
  friend int64_t device_synchronizations();
  friend int64_t take_stalls();
  friend void drop_waits(std::function<bool(int, int)>);

  struct Use {
    Access access;
    int stream;
    int64_t tick;
  };
  struct Block {
    size_t bytes;
    bool pinned;
    int stream;
    std::vector<Use> uses;
  };
  struct StreamRole {
    Clock clock{};
    std::deque<std::pair<int64_t, std::function<void()>>> queue;
  };

  int64_t advance(int stream);
  void run_until(int stream, int64_t tick);
  void run_all();
  bool is_stuck(const Event& event) const;
  Block* find(const void* address);
  void check(const std::string& what, Block& block, const Access& access, int stream);

  std::recursive_mutex mutex_;
  std::array<StreamRole, kStreams> lanes_;
  Clock host_{};
  std::map<const std::byte*, Block> blocks_;
  std::array<Usage, 2> usage_;  // device, pinned
  int64_t highest_ = 0;
  int64_t recent_peak_ = 0;
  int64_t synchronizations_ = 0;
  Clock old_{};  // what had been queued at the last take_stalls
  int64_t stalls_ = 0;
  std::vector<Event> stuck_;
  std::condition_variable_any resumed_;
  std::vector<std::string> faults_;
  std::optional<std::vector<Launch>> recorded_;
  std::function<bool(int, int)> dropped_;
};

}  // namespace deepshard::testing::sim
