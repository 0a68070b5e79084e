#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/device/worker.h>

#include <deque>
#include <future>

namespace deepshard::pipeline {

/// A tensor that crosses a boundary. It may be undefined.
struct Item {
  at::Tensor tensor;  ///< dense, and the sender's no longer
  bool needs_gradient = false;
  bool aliased = false;  ///< in one process, another value would share its memory
};

using Message = std::vector<Item>;

/// Carries messages one way between two ranks, behind their compute. Each starts with a header of
/// its types and shapes, so no two need be alike.
///
/// Where it can, a thread of its own does all the work. An accelerator's collectives must start in
/// one order, so there the caller's thread passes the header, and only the values follow in the
/// background.
class P2PChannel {
 public:
  P2PChannel(Group pair, int sender, at::Device where);

  static bool has_own_thread(const Group& group, at::Device where) {
    return where.is_cpu() && group.supports_async();
  }
  bool has_own_thread() const { return has_own_thread(pair_, where_); }
  const Group& group() const { return pair_; }

  /// Waits while too many are under way. The receiver must expect it under the same label.
  void send(Message message, const std::string& label);
  /// Waits for all that have been sent.
  void flush();

  void expect(const std::string& label);
  /// Waits for the oldest that is expected.
  Message take();

 private:
  struct Transfer {
    Message message;
    std::vector<Work> payloads;
  };

  void start(std::function<Transfer()> work);
  std::vector<int64_t> pass_header(std::vector<int64_t> header, const std::string& label) const;
  std::vector<Work> pass_values(const Message& message, const std::string& label) const;

  Group pair_;
  int sender_;
  at::Device where_;
  std::deque<std::future<Transfer>> transfers_;
  device::Worker worker_;  // last, so that it stops first
};

}  // namespace deepshard::pipeline
