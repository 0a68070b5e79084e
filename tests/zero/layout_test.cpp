#include <deepshard/zero/params/layout.h>
#include <gtest/gtest.h>

#include <random>

namespace deepshard::zero {
namespace {

TEST(Layout, GivesEveryElementOneOwner) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 7);
    const auto limit = static_cast<int64_t>(random() % 3000);
    std::vector<Item> items(random() % 12);
    for (Item& item : items) {
      item = {static_cast<int64_t>(random() % (1U << random() % 12)),
              static_cast<int>(random() % 2)};
    }
    std::vector<int> placed(items.size());
    for (const BucketLayout& bucket : lay_out(items, ranks, limit)) {
      ASSERT_EQ(bucket.size % (kAlignment * ranks), 0);
      int64_t end = 0;
      for (const auto& [item, range] : bucket.members) {
        ++placed[item];
        ASSERT_GE(range.begin, end);
        ASSERT_EQ(range.begin % kAlignment, 0);
        ASSERT_EQ(items[item].kind, items[bucket.members[0].item].kind);
        end = range.end;
        int64_t owned = 0;
        for (int rank = 0; rank < ranks; ++rank)
          owned += clip(range, bucket.chunk(rank, ranks)).size();
        ASSERT_EQ(owned, items[item].size);
      }
      ASSERT_LT(bucket.size - end, kAlignment * ranks);
      ASSERT_TRUE(bucket.members.size() == 1 || end <= limit);
    }
    ASSERT_EQ(placed, std::vector(items.size(), 1));
  }
}

TEST(Layout, CountsPastThirtyTwoBits) {
  const int64_t size = (int64_t{1} << 33) + 1;
  const BucketLayout bucket = lay_out(std::vector<Item>{{size, 0}}, 3, 100).at(0);
  EXPECT_GE(bucket.chunk(2, 3).end, size);
  EXPECT_EQ(bucket.chunk(1, 3).end, bucket.chunk(2, 3).begin);
}

}  // namespace
}  // namespace deepshard::zero
