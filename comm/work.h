#pragma once

#include <deepshard/comm/monitor.h>
#include <deepshard/device/streams.h>

#include <future>

namespace deepshard::comm {

/// Holds the state of one collective, from the call until its tensors may be used again.
///
/// On an accelerator, a collective runs on the process's one stream for collectives, and is queued
/// only after the one that was called before it, in whatever group. The ranks synchronize on the
/// host before each collective, so all launch them in the same order, as NCCL requires.
class WorkImpl {
 public:
  /// Must be called on the caller's thread. `work` keeps the tensors alive.
  WorkImpl(std::shared_ptr<CollectiveMonitor> monitor, at::Device where,
           std::function<void()> work);
  ~WorkImpl() { release(); }
  WorkImpl(const WorkImpl&) = delete;
  WorkImpl& operator=(const WorkImpl&) = delete;

  /// Waits until the previous collective has been queued. It is for a caller that will do the work
  /// itself.
  void await_turn() const;
  /// Does the work. It is called once, on the caller's thread or on the group's worker thread.
  void run(bool on_worker_thread);

  bool is_done() const;
  /// Orders this thread and its current stream after the work, and rethrows the work's exception.
  void wait();

 private:
  /// One collective's position in the process's launch order.
  struct Turn {
    std::shared_future<void> ended;
    std::weak_ptr<CollectiveMonitor> monitor;

    bool is_over() const;
    void await() const;
  };

  void release() noexcept;

  std::function<void()> work_;
  device::Stream caller_;
  device::Event called_;
  device::Event finished_;
  std::promise<void> promise_;
  Turn turn_;
  Turn previous_;
  std::mutex mutex_;  // guards `work_` after the end
};

}  // namespace deepshard::comm
