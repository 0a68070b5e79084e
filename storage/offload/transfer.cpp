#include <c10/core/StreamGuard.h>
#include <deepshard/common/trace.h>
#include <deepshard/storage/offload/transfer.h>

namespace deepshard::storage {

void CopyOrder::before_direct_access() {
  std::unique_lock lock(mutex_);
  if (fence_) return fence_->take();
  const device::Event last = last_;
  lock.unlock();
  last.synchronize();
}

Transfer::Transfer(at::Tensor to, at::Tensor from, CopyOrder* order, bool host_reads)
    : to_(std::move(to)), from_(std::move(from)), host_reads_(host_reads) {
  const bool to_host = to_.is_cpu();
  const at::Device where = (to_host ? from_ : to_).device();
  const TraceSpan span(TraceEvent::Kind::copy, to_host ? "to host" : "to device",
                       static_cast<int64_t>(to_.nbytes()));
  owner_ = device::current_stream(where);
  // The current stream may still be writing the source, or using the target's memory.
  const device::Event computed(owner_);
  const device::Stream stream = device::dedicated_stream(
      where, to_host ? device::StreamRole::to_host : device::StreamRole::to_device);
  const c10::OptionalStreamGuard on_stream(stream);
  computed.await();
  std::unique_lock<std::mutex> lock;
  if (order != nullptr) {
    lock = std::unique_lock(order->mutex_);
    order->last_.await();
  }
  to_.copy_(from_, /*non_blocking=*/true);
  copied_ = device::Event(stream);
  if (order != nullptr) order->last_ = copied_;
}

Transfer::Transfer(at::Tensor buffer, std::shared_future<void> done)
    : to_(std::move(buffer)), file_done_(std::move(done)) {}

Transfer::~Transfer() {
  if (file_done_.valid()) file_done_.wait();
  try {
    copied_.await(owner_);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed for good
  }
}

void Transfer::wait() const {
  if (file_done_.valid()) file_done_.get();
  host_reads_ ? copied_.synchronize() : copied_.await();
}

}  // namespace deepshard::storage
