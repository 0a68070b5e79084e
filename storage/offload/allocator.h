#pragma once

#include <deepshard/config_schemas/config.h>
#include <deepshard/device/memory/pool.h>
#include <deepshard/storage/offload/offloaded_tensor.h>

namespace deepshard::storage {

/// Allocates tensors that last as long as an engine, in the tier that one of the config's
/// `zero_optimization.offload_...` blocks names.
class OffloadAllocator {
 public:
  /// Throws Error, naming `block`, if no file can be created in the folder.
  OffloadAllocator(const OffloadConfig& config, std::string_view block,
                   device::MemoryTracker tracker);

  /// Whether a tensor for that device would live elsewhere.
  bool offloads(at::Device where) const {
    return file_ != nullptr || (to_host_ && !where.is_cpu());
  }
  const device::MemoryTracker& tracker() const { return tracker_; }

  /// `zeros` and `copy_of` reserve their disk space at once, and throw Error if there is none.
  OffloadedTensor zeros(int64_t size, const at::TensorOptions& options, MemoryKind kind);
  OffloadedTensor copy_of(const at::Tensor& values, MemoryKind kind);

 private:
  bool to_host_;
  device::Pool pinned_;
  std::vector<std::shared_ptr<const device::Pool::Block>> blocks_;
  std::shared_ptr<SpillFile> file_;
  int64_t file_size_ = 0;
  device::MemoryTracker tracker_;
};

}  // namespace deepshard::storage
