#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <memory>
#include <optional>

// A CPU has no streams: there, all of these are empty or do nothing.
namespace deepshard::device {

using Stream = std::optional<c10::Stream>;

/// For good. A thread starts on the first GPU, and its first event would make a context there.
void make_current(c10::Device device);

Stream current_stream(c10::Device device);
Stream new_stream(c10::Device device);

enum class StreamRole { collectives, to_device, to_host };

/// The process's one stream for that work on that device.
Stream dedicated_stream(c10::Device device, StreamRole role);

/// Blocks this thread until the stream's work is done.
void synchronize(const Stream& stream);
/// Likewise, for all the device's streams.
void synchronize(c10::Device device);

/// The work that a stream has been given so far.
class Event {
 public:
  Event() = default;
  explicit Event(const Stream& stream);

  /// Orders whatever this thread's current stream is given from now on after that work.
  void await() const;
  /// Likewise, for another stream of the device.
  void await(const Stream& waiter) const;
  /// Blocks this thread until that work is done.
  void synchronize() const;
  bool is_done() const { return !event_ || event_->query(); }

 private:
  Stream stream_;
  std::shared_ptr<c10::Event> event_;
};

/// Orders work on some memory that callers on different streams take turns at.
class StreamFence {
 public:
  explicit StreamFence(c10::Device device) : device_(device), last_(current_stream(device)) {}

  /// The current stream waits for the one that had the last turn.
  void take();

 private:
  c10::Device device_;
  Stream last_;
};

}  // namespace deepshard::device
