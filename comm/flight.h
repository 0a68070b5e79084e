#pragma once

#include <deepshard/comm/watch.h>
#include <deepshard/device/streams.h>

#include <future>

namespace deepshard::comm {

/// One collective, from the call until its tensors may be used again.
///
/// On an accelerator it runs on the process's one stream for collectives, and is queued only after
/// the one that was called before it, in whatever group. The ranks meet on the host before each, so
/// all launch them in one order, as NCCL demands.
class Flight {
 public:
  /// On the caller's thread. `work` holds the tensors.
  Flight(std::shared_ptr<Watch> watch, at::Device where, std::function<void()> work);
  ~Flight() { release(); }
  Flight(const Flight&) = delete;
  Flight& operator=(const Flight&) = delete;

  /// For a caller that will do the work itself.
  void await_turn() const;
  /// Once, on the caller's thread or on a group's own.
  void fly(bool on_own_thread);

  bool is_done() const;
  /// Orders this thread and its current stream after the work. Throws what that threw.
  void land();

 private:
  struct Turn {
    std::shared_future<void> ended;
    std::weak_ptr<Watch> watch;

    bool is_over() const;
    void await() const;
  };

  void release() noexcept;

  std::function<void()> work_;
  device::Stream caller_;
  device::Mark called_;
  device::Mark finished_;
  std::promise<void> promise_;
  Turn own_;
  Turn previous_;
  std::mutex mutex_;  // guards `work_` after the end
};

}  // namespace deepshard::comm
