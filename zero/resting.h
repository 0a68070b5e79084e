#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/config_schemas/config.h>
#include <deepshard/device/memory/pool.h>
#include <deepshard/device/memory/tracker.h>
#include <deepshard/zero/params/layout.h>

#include <functional>
#include <memory>

namespace deepshard {
namespace storage {
class SpillFile;
}

namespace zero {

/// A part of a resting tensor, on the device that works on it. If that is where it rests, it is the
/// memory itself, and nothing is copied.
class StagedView {
 public:
  StagedView() = default;
  virtual ~StagedView() = default;
  StagedView(const StagedView&) = delete;
  StagedView& operator=(const StagedView&) = delete;

  /// Waits until it has arrived. Throws Error if it could not be read.
  virtual at::Tensor get() = 0;
  /// Starts to write it back.
  virtual void write_back() {}
  /// Waits for that, or lets the current stream wait if it is an accelerator that writes. Throws
  /// Error if it failed.
  virtual void finish() {}
};

class Traffic;

/// A flat tensor that waits between uses on a device, in pinned host memory or on disk. Copies
/// share it.
class OffloadedTensor {
 public:
  OffloadedTensor() = default;
  explicit OffloadedTensor(at::Tensor memory, device::MemoryTracker::TrackedBytes tracked = {});

  bool defined() const { return size_ >= 0; }
  int64_t size() const { return size_; }
  at::ScalarType type() const { return type_; }
  /// Undefined on disk.
  const at::Tensor& memory() const { return memory_; }

  /// Starts to bring `range` to `where`. Without `read`, its values are arbitrary.
  std::shared_ptr<StagedView> fetch(Range range, at::Device where, bool read = true) const;
  /// All of it, perhaps without a copy.
  at::Tensor read(at::Device where) const { return fetch({0, size_}, where)->get(); }
  void write(const at::Tensor& values) const;

 private:
  friend class OffloadAllocator;

  at::Tensor memory_;
  std::shared_ptr<Traffic> traffic_;  // only in pinned memory
  std::shared_ptr<storage::SpillFile> file_;
  int64_t offset_ = 0;
  int64_t size_ = -1;
  at::ScalarType type_ = at::kByte;
  device::MemoryTracker::TrackedBytes tracked_;
};

/// Where one `offload_...` block puts things.
class OffloadAllocator {
 public:
  /// Throws Error, naming `block`, if no file can be created in the folder.
  OffloadAllocator(const OffloadConfig& config, std::string_view block,
                   device::MemoryTracker tracker);

  /// Whether what belongs to `where` rests elsewhere.
  bool offloads(at::Device where) const {
    return file_ != nullptr || (to_host_ && !where.is_cpu());
  }
  const device::MemoryTracker& tracker() const { return tracker_; }

  /// These claim their disk space at once, and throw Error if there is none.
  OffloadedTensor zeros(int64_t size, const at::TensorOptions& options, MemoryKind kind);
  OffloadedTensor copy_of(const at::Tensor& values, MemoryKind kind);

 private:
  OffloadedTensor pinned_zeros(int64_t size, at::ScalarType type, MemoryKind kind);

  bool to_host_;
  std::unique_ptr<device::Pool> pinned_;
  std::vector<std::shared_ptr<const device::Pool::Block>> blocks_;
  std::shared_ptr<storage::SpillFile> file_;
  int64_t file_size_ = 0;
  device::MemoryTracker tracker_;
};

}  // namespace zero
}  // namespace deepshard
