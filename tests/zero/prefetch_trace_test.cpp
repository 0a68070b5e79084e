#include <deepshard/zero/gather/prefetch_trace.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace deepshard::zero {
namespace {

TEST(PrefetchTrace, PredictsARepeatedCycleAndRecoversFromAnyChange) {
  std::mt19937 random(1);
  const std::vector<int64_t> sizes{1, 10, 100, 1000, 10000, 100000};
  PrefetchTrace order(sizes);
  for (int round = 0; round < 200; ++round) {
    std::vector<size_t> cycle(1 + random() % 20);
    for (size_t& bucket : cycle) bucket = random() % sizes.size();
    for (const size_t bucket : cycle) order.use(bucket);
    order.end_cycle();
    const PrefetchTrace::Position start = order.position();
    order.use(random() % sizes.size());  // an evaluation
    order.return_to(start);

    for (size_t done = 0; done < cycle.size(); order.use(cycle[done++])) {
      ASSERT_TRUE(std::ranges::equal(order.ahead(), std::span(cycle).subspan(done)));
      const size_t wanted = random() % sizes.size();
      int64_t distance = 0;
      size_t at = done;
      for (; at < cycle.size() && cycle[at] != wanted; ++at) distance += sizes[cycle[at]];
      ASSERT_EQ(order.distance_to(wanted),
                at < cycle.size() ? std::optional(distance) : std::nullopt);
    }
    order.end_cycle();
  }
}

TEST(PrefetchTrace, ContinuesFromThePositionAfterASkip) {
  PrefetchTrace order({1, 1, 1, 1});
  for (const size_t bucket : {0, 1, 2, 3, 2, 1}) order.use(bucket);
  order.end_cycle();
  order.use(2);
  EXPECT_EQ(order.ahead().front(), 3);
}

}  // namespace
}  // namespace deepshard::zero
