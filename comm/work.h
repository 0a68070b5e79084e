#pragma once

#include <deepshard/comm/monitor.h>
#include <deepshard/device/streams.h>

#include <future>

namespace deepshard::comm {

/// Holds the state of one collective, from the call until its tensors may be used again.
///
/// On an accelerator, a collective runs on a stream of its group, but is queued only after the one
/// that was called before it, in whatever group. So ranks that make their calls in the same order
/// also launch them in that order, as NCCL requires.
class WorkImpl {
 public:
  /// Must be called on the caller's thread. `work` keeps the tensors alive.
  WorkImpl(std::shared_ptr<CollectiveMonitor> monitor, at::Device where, device::Stream stream,
           std::function<void()> work);
  ~WorkImpl() { release(); }
  WorkImpl(const WorkImpl&) = delete;
  WorkImpl& operator=(const WorkImpl&) = delete;

  /// Waits until the previous collective has been queued. It is for a caller that will do the work
  /// itself.
  void await_turn() const;
  /// Waits until every collective that has been called on an accelerator has been queued.
  static void await_all_turns();
  /// Does the work. It is called once, on the caller's thread or on the group's worker thread.
  void run(bool on_worker_thread);

  bool is_done() const;
  /// Orders this thread and its current stream after the work, and rethrows the work's exception.
  void wait();
  /// Does `wait` for a later collective, on that one's thread and stream. The caller's stream does
  /// not wait.
  void precede() const;

 private:
  /// One collective's position in the process's launch order.
  struct Turn {
    std::shared_future<void> ended;
    std::weak_ptr<CollectiveMonitor> monitor;

    bool is_over() const;
    void await() const;
  };

  /// Returns the process's last turn, and replaces it if there is a `next`.
  static Turn last_turn(const Turn* next);
  void release() noexcept;

  std::function<void()> work_;
  device::Stream stream_;
  device::Stream caller_;
  device::Event called_;
  device::Event finished_;
  std::promise<void> promise_;
  Turn turn_;
  Turn previous_;
  std::mutex mutex_;  // guards `work_` after the end
};

}  // namespace deepshard::comm
