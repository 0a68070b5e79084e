#pragma once

#include <deepshard/comm/transport/transport.h>
#include <deepshard/device/nccl.h>
#include <deepshard/device/streams.h>

#include <condition_variable>
#include <deque>
#include <thread>

namespace deepshard::comm {

/// Owns one non-blocking NCCL communicator. The host does not wait for the work that it queues, and
/// after an error that work may never end. So a watchdog thread polls for errors and for the
/// deadline. On either, it aborts every communicator of the process, because their work waits for
/// each other.
class Communicator {
 public:
  using Result = device::Nccl::Result;
  using Call = std::function<Result(device::Nccl::Comm, c10::Stream)>;

  struct Options {
    at::Device device;
    Seconds timeout;
    /// This is called during waits, and may end them by throwing.
    std::function<void()> poll_failures;
    /// The watchdog calls this with the time for which the work has made no progress. It may abort
    /// the work by throwing.
    std::function<void(Seconds)> watch;
    /// Tells the other ranks that this one is done. Returns whether they are all done too.
    std::function<bool()> leave;
  };

  /// Collective. `host` carries NCCL's id.
  Communicator(device::Nccl& nccl, Transport& host, Options options);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Makes the calls as one NCCL group, and returns once their work is queued on the current
  /// stream. Throws Error if NCCL fails.
  void launch(const std::vector<Call>& calls);

  /// Throws Error if the communicator has failed or been aborted.
  void check();
  /// Notes that some rank has failed, so work that is still queued gets only a short grace period.
  void abort();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // These methods need the process's lock on NCCL.
  Result poll();
  void check_result(Result result);
  void abort_all(const std::string& cause);
  void throw_if_failed() const;
  void await(Lock& lock, Seconds timeout, const std::function<bool()>& is_over);
  void await_launch(Lock& lock);
  void run_watchdog();
  void close(Lock& lock);
  void release(Lock& lock);

  device::Nccl& nccl_;
  Options options_;
  device::Nccl::Comm comm_ = nullptr;
  std::deque<device::Event> queued_;
  std::string failure_;
  bool failure_is_remote_ = false;
  bool launching_ = false;
  bool abort_requested_ = false;
  bool stopping_ = false;
  std::condition_variable stop_;
  std::thread watchdog_;
};

}  // namespace deepshard::comm
