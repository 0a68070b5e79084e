#include <ATen/ops/empty.h>
#include <deepshard/device/memory/pinned.h>
#include <deepshard/storage/offload/pool.h>

namespace deepshard::storage {
namespace {

at::Tensor empty_bytes(int64_t bytes, at::Device where) {
  return at::empty({bytes}, at::device(where).dtype(at::kByte));
}

}  // namespace

OffloadPool::OffloadPool(at::Device where, bool contiguous)
    : tier_(MemoryTier::device),
      unpooled_(contiguous ? std::nullopt : std::optional(where)),
      pool_([where](int64_t bytes) { return empty_bytes(bytes, where); }),
      order_(std::make_shared<CopyOrder>(where)) {}

OffloadPool::OffloadPool()
    : tier_(MemoryTier::host),
      pool_([](int64_t bytes) { return device::empty_pinned({bytes}, at::kByte); }),
      order_(std::make_shared<CopyOrder>()) {}

OffloadPool::OffloadPool(std::shared_ptr<SpillFile> file)
    : tier_(MemoryTier::disk), pool_([](int64_t) { return at::Tensor(); }), file_(std::move(file)) {
  pool_.grow(int64_t{1} << 60);  // the file grows by itself
}

OffloadPool::~OffloadPool() {
  try {
    if (tier_ == MemoryTier::host) order_->before_direct_access();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed for good
  }
}

OffloadedTensor OffloadPool::take(int64_t bytes) {
  if (unpooled_) return OffloadedTensor(empty_bytes(bytes, *unpooled_), {}, order_);
  const std::shared_ptr<const device::Pool::Block> block = pool_.take(bytes);
  if (file_) return {file_, block->offset, bytes, at::kByte, block};
  return OffloadedTensor(block->bytes, block, order_);
}

bool OffloadPool::reserve(int64_t bytes) {
  try {
    if (pool_.reserved() == 0) pool_.grow(bytes);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

void OffloadPool::consolidate() {
  if (!pool_.can_consolidate()) return;
  if (tier_ == MemoryTier::host) order_->before_direct_access();
  pool_.consolidate();
}

}  // namespace deepshard::storage
