#pragma once

#include <deepshard/comm/monitor.h>
#include <deepshard/device/streams.h>

#include <future>

namespace deepshard::comm {

/// One collective, from the call until its tensors may be used again.
///
/// On an accelerator it runs on the process's one stream for collectives, and is queued only after
/// the one that was called before it, in whatever group. The ranks meet on the host before each, so
/// all launch them in one order, as NCCL demands.
class WorkImpl {
 public:
  /// On the caller's thread. `work` holds the tensors.
  WorkImpl(std::shared_ptr<CollectiveMonitor> monitor, at::Device where,
           std::function<void()> work);
  ~WorkImpl() { release(); }
  WorkImpl(const WorkImpl&) = delete;
  WorkImpl& operator=(const WorkImpl&) = delete;

  /// For a caller that will do the work itself.
  void await_turn() const;
  /// Once, on the caller's thread or on a group's own.
  void run(bool on_own_thread);

  bool is_done() const;
  /// Orders this thread and its current stream after the work. Throws what that threw.
  void wait();

 private:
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
  Turn own_;
  Turn previous_;
  std::mutex mutex_;  // guards `work_` after the end
};

}  // namespace deepshard::comm
