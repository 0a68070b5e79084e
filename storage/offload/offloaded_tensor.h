#pragma once

#include <ATen/core/Tensor.h>
#include <deepshard/common/range.h>
#include <deepshard/device/memory/tracker.h>
#include <deepshard/storage/offload/transfer.h>

#include <memory>

namespace deepshard::storage {

class SpillFile;
class StagedView;

/// A flat tensor that lives in one of three tiers: on a device, in pinned host memory, or in a
/// file. Both ZeRO's shards and checkpointed inputs are stored in these. Copies of the object share
/// the memory.
class OffloadedTensor {
 public:
  OffloadedTensor() = default;
  /// Wraps a tensor in memory. `order` is needed if copies on other streams may be under way.
  explicit OffloadedTensor(at::Tensor memory, std::shared_ptr<const void> owner = {},
                           std::shared_ptr<CopyOrder> order = {});
  /// Wraps `size` elements of a file, starting at the byte `offset`.
  OffloadedTensor(std::shared_ptr<SpillFile> file, int64_t offset, int64_t size,
                  at::ScalarType type, std::shared_ptr<const void> owner);

  bool defined() const { return size_ >= 0; }
  int64_t size() const { return size_; }
  at::ScalarType type() const { return type_; }
  /// Returns the tensor in memory, which is undefined if the data is on disk.
  const at::Tensor& memory() const { return memory_; }

  /// These start to copy all the elements to or from a contiguous tensor, which for a file must be
  /// on the CPU. They return null if the copy is already ordered with the current stream.
  std::shared_ptr<Transfer> copy_to(const at::Tensor& target) const;
  std::shared_ptr<Transfer> copy_from(const at::Tensor& source) const;

  /// Starts to bring `range` to `where`. Without `read`, its values are arbitrary.
  std::shared_ptr<StagedView> fetch(Range range, at::Device where, bool read = true) const;
  /// Returns all the elements on `where`, without a copy if they are already there.
  at::Tensor read(at::Device where) const;
  /// Overwrites all the elements, and returns when the values have been stored.
  void write(const at::Tensor& values) const;

 private:
  friend class StagedView;

  std::shared_ptr<Transfer> copy(const at::Tensor& to, const at::Tensor& from) const;

  at::Tensor memory_;
  std::shared_ptr<CopyOrder> order_;
  std::shared_ptr<SpillFile> file_;
  int64_t offset_ = 0;
  int64_t size_ = -1;
  at::ScalarType type_ = at::kByte;
  std::shared_ptr<const void> owner_;  // its block of a pool, or its entry in a MemoryTracker
};

/// An offloaded tensor, staged on the device that computes with it. If it already lives there,
/// nothing is copied.
class StagedView {
 public:
  StagedView(OffloadedTensor source, at::Device where, bool read);

  /// Waits for the fetch, and returns the staged tensor. Throws Error if it could not be read.
  at::Tensor get();
  /// Starts to copy the staged tensor back to its tier.
  void write_back();
  /// Waits for the pending copy, or makes the current stream wait if an accelerator does the
  /// writing. Throws Error if the copy failed.
  void finish();

 private:
  OffloadedTensor source_;
  at::Device where_;
  at::Tensor buffer_;  // undefined if the source is already on `where_`
  device::Stream buffer_stream_;
  std::unique_ptr<StagedView> on_accelerator_;  // a file's second hop, from the pinned buffer
  std::shared_ptr<Transfer> transfer_;
};

}  // namespace deepshard::storage
