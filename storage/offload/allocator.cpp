#include <ATen/ops/empty.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/storage/offload/allocator.h>
#include <deepshard/storage/offload/spill_file.h>
#include <fmt/format.h>

#include <bit>

namespace deepshard::storage {

OffloadAllocator::OffloadAllocator(const OffloadConfig& config, std::string_view block,
                                   device::MemoryTracker tracker)
    : to_host_(config.device == OffloadDevice::cpu),
      // LibTorch rounds each pinned allocation up to a power of two, so tensors share larger ones.
      pinned_([total = int64_t{0}](int64_t bytes) mutable {
        const auto slab = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, total / 8)));
        total += slab;
        return device::empty_pinned({slab}, at::kByte);
      }),
      tracker_(std::move(tracker)) {
  if (config.device != OffloadDevice::nvme) return;
  file_ = std::make_shared<SpillFile>(config.path,
                                      fmt::format("zero_optimization.{}.nvme_path", block));
}

OffloadedTensor OffloadAllocator::zeros(int64_t size, const at::TensorOptions& options,
                                        MemoryKind kind) {
  const at::ScalarType type = c10::typeMetaToScalarType(options.dtype());
  const int64_t bytes = size * static_cast<int64_t>(c10::elementSize(type));
  if (file_) {
    file_->reserve(file_size_, bytes);
    return {file_, std::exchange(file_size_, file_size_ + bytes), size, type,
            tracker_.track(kind, MemoryTier::disk, bytes)};
  }
  if (!offloads(options.device()))
    return OffloadedTensor(at::empty({size}, options).zero_(),
                           tracker_.track(kind, MemoryTier::device, bytes));
  // A block is never used twice, because a copy may outlast its tensor.
  const at::Tensor& block = blocks_.emplace_back(pinned_.take(bytes))->bytes;
  return OffloadedTensor(block.view(type).zero_(), tracker_.track(kind, MemoryTier::host, bytes),
                         std::make_shared<CopyOrder>());
}

OffloadedTensor OffloadAllocator::copy_of(const at::Tensor& values, MemoryKind kind) {
  OffloadedTensor copy = zeros(values.numel(), values.options(), kind);
  copy.write(values);
  return copy;
}

}  // namespace deepshard::storage
