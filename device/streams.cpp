#include <c10/core/impl/VirtualGuardImpl.h>
#include <deepshard/device/streams.h>

#include <utility>

namespace deepshard::device {

Stream current_stream(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

Stream new_stream(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
}

void synchronize(const Stream& stream) {
  if (stream) stream->synchronize();
}

void synchronize(c10::Device device) {
  if (!device.is_cpu())
    c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
}

Mark::Mark(const Stream& stream) : stream_(stream) {
  if (!stream) return;
  event_ = std::make_shared<c10::Event>(stream->device_type());
  event_->record(*stream);
}

void Mark::await() const {
  if (!stream_) return;
  const Stream now = current_stream(stream_->device());
  if (now && now != stream_) event_->block(*now);
}

void Mark::synchronize() const {
  if (event_) event_->synchronize();
}

void Relay::take() {
  const Stream now = current_stream(device_);
  if (now != last_) Mark(std::exchange(last_, now)).await();
}

}  // namespace deepshard::device
