#include <deepshard/device/accelerator.h>
#include <deepshard/device/streams.h>
#include <deepshard/torch_ext/streams.h>

#include <map>
#include <mutex>
#include <utility>

namespace deepshard::device {
namespace {

constexpr int kHighPriority = -1;  // for collectives, which hold up other ranks

}  // namespace

void make_current(c10::Device device) { torch_ext::set_device(device); }

Stream current_stream(c10::Device device) { return torch_ext::current_stream(device); }

Stream new_stream(c10::Device device) { return torch_ext::new_stream(device); }

Stream dedicated_stream(c10::Device device, StreamRole role) {
  if (device.is_cpu()) return std::nullopt;
  static std::mutex mutex;
  static auto* const streams = new std::map<std::tuple<c10::DeviceType, int, StreamRole>, Stream>;
  const std::scoped_lock lock(mutex);
  Stream& stream = (*streams)[{device.type(), device.index(), role}];
  const int priority = role == StreamRole::collectives ? kHighPriority : 0;
  if (!stream) stream = torch_ext::new_stream(device, priority);
  return stream;
}

Stream collective_stream(c10::Device device) {
  const Accelerator* known = accelerator_of(device);
  return known != nullptr && known->nccl().orders_launches()
             ? torch_ext::new_stream(device, kHighPriority)
             : dedicated_stream(device, StreamRole::collectives);
}

void synchronize(const Stream& stream) {
  if (stream) stream->synchronize();
}

void synchronize(c10::Device device) { torch_ext::synchronize_device(device); }

Event::Event(const Stream& stream) : stream_(stream) {
  if (!stream) return;
  event_ = std::make_shared<c10::Event>(stream->device_type());
  event_->record(*stream);
}

void Event::await() const {
  if (stream_) await(current_stream(stream_->device()));
}

void Event::await(const Stream& waiter) const {
  if (stream_ && waiter && waiter != stream_) event_->block(*waiter);
}

void Event::synchronize() const {
  if (event_) event_->synchronize();
}

void StreamFence::take() {
  const Stream now = current_stream(device_);
  if (now != last_) Event(std::exchange(last_, now)).await();
}

}  // namespace deepshard::device
