#pragma once

#include <deepshard/device/memory/pool.h>
#include <deepshard/storage/offload/offloaded_tensor.h>

namespace deepshard::storage {

/// Allocates short-lived bytes in one tier, and reuses them. All their copies run in the order in
/// which they were started, so a block may be given to another tensor at any time.
class OffloadPool {
 public:
  /// Creates a pool on the device. Unless `contiguous`, each tensor comes from LibTorch's
  /// allocator.
  OffloadPool(at::Device where, bool contiguous);
  /// Creates a pool in pinned host memory.
  OffloadPool();
  /// Creates a pool on disk.
  explicit OffloadPool(std::shared_ptr<SpillFile> file);
  ~OffloadPool();
  OffloadPool(const OffloadPool&) = delete;
  OffloadPool& operator=(const OffloadPool&) = delete;

  MemoryTier tier() const { return tier_; }
  OffloadedTensor take(int64_t bytes);

  /// Gives the pool its first allocation, unless it has one. Returns false if there is no room.
  bool reserve(int64_t bytes);
  /// Replaces the pool's allocations by a single one, if no block is in use.
  void consolidate();
  int64_t reserved() const { return file_ ? pool_.reach() : pool_.reserved(); }

 private:
  MemoryTier tier_;
  std::optional<at::Device> unpooled_;
  device::Pool pool_;
  std::shared_ptr<CopyOrder> order_;
  std::shared_ptr<SpillFile> file_;
};

}  // namespace deepshard::storage
