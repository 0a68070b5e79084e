#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>
#include <optional>

// A CPU has no streams: there, all of these are empty or do nothing.
namespace deepshard::device {

using Stream = std::optional<c10::Stream>;

/// Makes `device` this thread's current device from now on. A thread starts on the first GPU, and
/// its first event would create a context there.
void make_current(c10::Device device);

Stream current_stream(c10::Device device);
Stream new_stream(c10::Device device);

enum class StreamRole { collectives, to_device, to_host };

/// Returns the process's one stream for that role on that device.
Stream dedicated_stream(c10::Device device, StreamRole role);
/// Returns a stream for one communicator. That is a new one if NCCL orders its launches itself, and
/// otherwise the process's one stream for collectives.
Stream collective_stream(c10::Device device);

/// Blocks this thread until the stream's work is done.
void synchronize(const Stream& stream);
/// Blocks this thread until the work of all the device's streams is done.
void synchronize(c10::Device device);

/// Marks the work that has been queued on a stream so far.
class Event {
 public:
  Event() = default;
  explicit Event(const Stream& stream);

  /// Makes this thread's current stream wait for the marked work. The host does not block.
  void await() const;
  /// Makes `waiter`, a stream of the same device, wait for the marked work.
  void await(const Stream& waiter) const;
  /// Blocks this thread until the marked work is done.
  void synchronize() const;
  bool is_done() const { return !event_ || event_->query(); }

 private:
  Stream stream_;
  std::shared_ptr<c10::Event> event_;
};

/// Orders the accesses to some memory that callers on different streams use in turn.
class StreamFence {
 public:
  explicit StreamFence(c10::Device device) : device_(device), last_(current_stream(device)) {}

  /// Makes the current stream wait for the stream that used the memory last.
  void take();

 private:
  c10::Device device_;
  Stream last_;
};

}  // namespace deepshard::device
