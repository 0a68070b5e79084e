#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/device/worker.h>

#include <deque>
#include <future>

namespace deepshard::pipeline {

/// A tensor that crosses a stage boundary. It may be undefined.
struct Item {
  at::Tensor tensor;  ///< dense; the sender must no longer use it
  bool needs_gradient = false;
  bool aliased = false;  ///< in one process, another value would share its memory
};

using Message = std::vector<Item>;

/// Carries messages one way between two ranks, overlapped with their computation. Each message
/// starts with a header of its types and shapes, so messages may all differ.
///
/// Where possible, a worker thread does all the work. An accelerator's collectives must start in
/// the same order on all ranks, so there the caller's thread transfers the header, and only the
/// values follow asynchronously.
class P2PChannel {
 public:
  P2PChannel(Group pair, int sender, at::Device where);

  static bool has_worker_thread(const Group& group, at::Device where) {
    return where.is_cpu() && group.supports_async();
  }
  bool has_worker_thread() const { return has_worker_thread(pair_, where_); }
  const Group& group() const { return pair_; }

  /// Starts a send, after waiting while too many are pending. The receiver must call `expect` with
  /// the same label.
  void send(Message message, const std::string& label);
  /// Waits for all pending sends.
  void flush();

  /// Starts to receive a message.
  void expect(const std::string& label);
  /// Waits for the oldest expected message, and returns it.
  Message take();

 private:
  struct Transfer {
    Message message;
    std::vector<Work> payloads;
  };

  void start(std::function<Transfer()> work);
  std::vector<int64_t> transfer_header(std::vector<int64_t> header, const std::string& label) const;
  std::vector<Work> transfer_values(const Message& message, const std::string& label) const;

  Group pair_;
  int sender_;
  at::Device where_;
  std::deque<std::future<Transfer>> transfers_;
  device::Worker worker_;  // last, so that it stops first
};

}  // namespace deepshard::pipeline
