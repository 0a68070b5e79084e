#include <ATen/ops/empty.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/torch_ext/allocator/caching_allocator.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace deepshard::torch_ext {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

size_t resident_bytes(void* block, size_t bytes) {
  const auto page = static_cast<size_t>(getpagesize());
  std::vector<unsigned char> pages(bytes / page);
  EXPECT_EQ(mincore(block, bytes, pages.data()), 0);
  return page * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
}

TEST(Arena, BlocksNeverOverlapAndFreeSpaceJoinsUp) {
  Arena arena(64 * kMiB);
  std::mt19937 random(1);
  std::map<char*, size_t> blocks;
  for (int step = 0; step < 20'000; ++step) {
    if (blocks.size() > random() % 60) {
      const auto victim = std::next(blocks.begin(), static_cast<int>(random() % blocks.size()));
      arena.release(victim->first);
      blocks.erase(victim);
      continue;
    }
    const size_t size = 1 + random() % (size_t{1} << random() % 21);
    auto* block = static_cast<char*>(arena.allocate(size));
    ASSERT_TRUE(arena.owns(block) && arena.owns(block + size - 1));
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block) % 64, 0);
    const auto after = blocks.lower_bound(block);
    ASSERT_TRUE(after == blocks.end() || block + size <= after->first);
    ASSERT_TRUE(after == blocks.begin() ||
                std::prev(after)->first + std::prev(after)->second <= block);
    blocks[block] = size;
  }
  for (const auto& [block, size] : blocks) arena.release(block);
  EXPECT_NE(arena.allocate(64 * kMiB), nullptr);
  EXPECT_EQ(arena.allocate(1), nullptr);
}

TEST(Arena, ALimitCostsOnlyIdlePages) {
  Arena arena(64 * kMiB);
  const auto filled = [&](size_t bytes) { return std::memset(arena.allocate(bytes), 7, bytes); };
  void* first = filled(8 * kMiB);
  const auto* kept = static_cast<char*>(filled(2 * kMiB));
  arena.release(first);
  arena.limit(14 * kMiB);
  EXPECT_EQ(arena.take_pages().peak_occupied, 10 * kMiB);
  filled(10 * kMiB);  // which does not fit in the hole
  EXPECT_EQ(resident_bytes(first, 64 * kMiB), 14 * kMiB);
  arena.limit(0);
  EXPECT_EQ(resident_bytes(first, 64 * kMiB), 12 * kMiB);
  EXPECT_EQ(arena.take_pages().peak_occupied, 12 * kMiB);
  EXPECT_EQ(std::count(kept, kept + 2 * kMiB, 7), 2 * kMiB);
}

TEST(Arena, GivesIdleMemoryBackAndKeepsLiveData) {
  Arena arena(64 * kMiB);
  void* large = arena.allocate(32 * kMiB);
  auto* kept = static_cast<char*>(arena.allocate(100));
  std::memset(large, 1, 32 * kMiB);
  std::memset(kept, 7, 100);
  arena.release(large);
  arena.trim(2);
  arena.trim(2);
  EXPECT_EQ(resident_bytes(large, 32 * kMiB), 32 * kMiB);
  arena.trim(2);
  EXPECT_EQ(resident_bytes(large, 32 * kMiB), 0);
  EXPECT_EQ(std::count(kept, kept + 100, 7), 100);
}

TEST(Allocator, ActsOnlyInsideItsScope) {
  at::Tensor inside;
  {
    const kernels::CpuOptionsGuard scope({.caching_allocator = true});
    inside = at::empty({100'000});
  }
  EXPECT_TRUE(tensor_arena().owns(inside.data_ptr()));
  EXPECT_FALSE(tensor_arena().owns(at::empty({100'000}).data_ptr()));
}

}  // namespace
}  // namespace deepshard::torch_ext
