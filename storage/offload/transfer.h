#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/device/streams.h>

#include <future>
#include <mutex>

namespace deepshard::storage {

/// Keeps the copies to and from some memory in the order in which they were started, whatever their
/// streams.
class CopyOrder {
 public:
  /// Orders the copies of pinned memory.
  CopyOrder() = default;
  /// Orders the copies of device memory, which run on the caller's stream.
  explicit CopyOrder(at::Device where) : fence_(where) {}

  /// Waits until this thread, or its current stream, may access the memory directly.
  void before_direct_access();

 private:
  friend class Transfer;

  std::mutex mutex_;
  device::Event last_;
  std::optional<device::StreamFence> fence_;
};

/// An asynchronous copy, which keeps its tensors alive until it has ended.
class Transfer {
 public:
  /// Starts a copy between an accelerator and pinned memory, on the stream for that direction.
  /// `order` may be null. With `host_reads`, `wait` blocks this thread.
  Transfer(at::Tensor to, at::Tensor from, CopyOrder* order, bool host_reads);
  /// Tracks a file's read or write of `buffer`.
  Transfer(at::Tensor buffer, std::shared_future<void> done);
  ~Transfer();
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  /// Orders this thread and its current stream after the copy. Throws Error if that failed.
  void wait() const;
  /// Names the stream whose allocator gets the device's tensor back, if that is not the one that
  /// started the copy. It may reuse the memory at once, so the destructor makes it wait.
  void release_on(const device::Stream& stream) { owner_ = stream; }

 private:
  at::Tensor to_;
  at::Tensor from_;
  bool host_reads_ = false;
  device::Stream owner_;
  device::Event copied_;
  std::shared_future<void> file_done_;
};

}  // namespace deepshard::storage
