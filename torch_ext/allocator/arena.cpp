#include <deepshard/torch_ext/allocator/arena.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace deepshard::torch_ext {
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
  count_block(offset, size, 1);
  enforce_limit();
  usage_.live += size;
  peak_resident_ = std::max(peak_resident_, usage_.resident);
  usage_.peak_live = std::max(usage_.peak_live, usage_.live);
  return base_ + offset;
}

void Arena::release(void* block) {
  auto offset = static_cast<size_t>(static_cast<std::byte*>(block) - base_);
  const std::scoped_lock lock(mutex_);
  const size_t size = live_.extract(offset).mapped();
  count_block(offset, size, -1);
  usage_.live -= size;
  free_.give(offset, size);
}

bool Arena::owns(const void* block) const {
  return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(base_) < capacity_;
}

void Arena::trim(int64_t idle_periods) {
  const std::scoped_lock lock(mutex_);
  for (size_t page = 0; page < pages_.size(); ++page) {
    if (pages_[page].last_used <= period_ - idle_periods) release_page(page);
  }
  ++period_;
}

Arena::Usage Arena::take_usage() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(usage_, {usage_.live, usage_.live, usage_.resident});
}

void Arena::limit(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  limit_ = bytes;
  enforce_limit();
}

Arena::Pages Arena::take_pages() {
  const std::scoped_lock lock(mutex_);
  return {std::exchange(peak_occupied_, occupied_), std::exchange(peak_resident_, usage_.resident),
          usage_.resident};
}

void Arena::count_block(size_t offset, size_t size, int change) {
  const size_t end = round_up(offset + size, kPage) / kPage;
  if (pages_.size() < end) pages_.resize(end);
  for (size_t index = offset / kPage; index < end; ++index) {
    Page& page = pages_[index];
    if (std::exchange(page.last_used, period_) == 0) usage_.resident += kPage;
    if (page.blocks == 0) occupied_ += kPage;
    page.blocks += change;
    if (page.blocks == 0) occupied_ -= kPage;
  }
  peak_occupied_ = std::max(peak_occupied_, occupied_);
}

/// Returns a page to the system, unless it is in use.
void Arena::release_page(size_t page) {
  if (pages_[page].blocks > 0 || std::exchange(pages_[page].last_used, 0) == 0) return;
  madvise(base_ + page * kPage, kPage, MADV_DONTNEED);
  usage_.resident -= kPage;
}

void Arena::enforce_limit() {
  for (size_t page = pages_.size(); page > 0 && usage_.resident > std::max(limit_, occupied_);)
    release_page(--page);
}

}  // namespace deepshard::torch_ext
