#include <deepshard/device/cpu/arena.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace deepshard::device::cpu {
namespace {

constexpr size_t kPage = size_t{2} << 20;
constexpr size_t kAlignment = 64;

constexpr size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

}  // namespace

Arena::Arena(size_t capacity) {
  capacity = round_up(capacity, kPage);
  void* mapping = mmap(nullptr, capacity + kPage, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return;
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  mapping_ = mapping;
  base_ = static_cast<std::byte*>(mapping) + (round_up(address, kPage) - address);
  capacity_ = capacity;
  madvise(base_, capacity_, MADV_HUGEPAGE);
  free_.give(0, capacity_);
}

Arena::~Arena() {
  if (mapping_ != nullptr) munmap(mapping_, capacity_ + kPage);
}

void* Arena::allocate(size_t bytes) {
  if (bytes == 0 || bytes > capacity_) return nullptr;
  const size_t size = round_up(bytes, kAlignment);
  const std::scoped_lock lock(mutex_);
  const std::optional<size_t> fit = free_.take(size);
  if (!fit) return nullptr;
  const size_t offset = *fit;
  live_.emplace(offset, size);
  touch(offset, size);
  usage_.live += size;
  usage_.peak_live = std::max(usage_.peak_live, usage_.live);
  return base_ + offset;
}

void Arena::release(void* block) {
  auto offset = static_cast<size_t>(static_cast<std::byte*>(block) - base_);
  const std::scoped_lock lock(mutex_);
  const size_t size = live_.extract(offset).mapped();
  touch(offset, size);
  usage_.live -= size;
  free_.give(offset, size);
}

bool Arena::owns(const void* block) const {
  return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(base_) < capacity_;
}

void Arena::trim(int64_t idle_periods) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [offset, size] : free_.parts()) {
    const size_t end = std::min((offset + size) / kPage, last_used_.size());
    for (size_t page = round_up(offset, kPage) / kPage; page < end; ++page) {
      if (last_used_[page] == 0 || last_used_[page] > period_ - idle_periods) continue;
      madvise(base_ + page * kPage, kPage, MADV_DONTNEED);
      last_used_[page] = 0;
      usage_.resident -= kPage;
    }
  }
  ++period_;
}

Arena::Usage Arena::take_usage() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(usage_, {usage_.live, usage_.live, usage_.resident});
}

void Arena::touch(size_t offset, size_t size) {
  const size_t end = round_up(offset + size, kPage) / kPage;
  if (last_used_.size() < end) last_used_.resize(end);
  for (size_t page = offset / kPage; page < end; ++page) {
    if (std::exchange(last_used_[page], period_) == 0) usage_.resident += kPage;
  }
}

}  // namespace deepshard::device::cpu
