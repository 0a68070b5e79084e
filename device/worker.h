#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace deepshard::device {

/// Runs jobs in order on a thread of its own, which starts with the first job. Jobs must not throw.
class Worker {
 public:
  Worker() = default;
  /// Finishes the queued jobs.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  void post(std::function<void()> job);
  void wait_until_idle();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;  // the front one stays while it runs
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace deepshard::device
