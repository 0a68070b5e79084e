#include <deepshard/config_schemas/batch.h>
#include <deepshard/tests/support/expect.h>

#include <random>

namespace deepshard::testing {
namespace {

using config::derive_batch_sizes;

auto as_tuple(const BatchSizes& sizes) {
  return std::tuple(sizes.global, sizes.micro, sizes.accumulation);
}

TEST(BatchSizes, AnyTwoGiveTheThird) {
  std::mt19937 random(1);
  const auto draw = [&] { return static_cast<int64_t>(1 + random() % 40); };
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t micro = draw();
    const int64_t steps = draw();
    const int64_t ranks = draw();
    const int64_t global = micro * steps * ranks;
    const std::tuple all(global, micro, steps);
    ASSERT_EQ(as_tuple(derive_batch_sizes({global, micro, steps}, ranks)), all);
    ASSERT_EQ(as_tuple(derive_batch_sizes({{}, micro, steps}, ranks)), all);
    ASSERT_EQ(as_tuple(derive_batch_sizes({global, {}, steps}, ranks)), all);
    ASSERT_EQ(as_tuple(derive_batch_sizes({global, micro, {}}, ranks)), all);
    ASSERT_EQ(as_tuple(derive_batch_sizes({global, {}, {}}, ranks)),
              std::tuple(global, micro * steps, 1));
    ASSERT_EQ(as_tuple(derive_batch_sizes({{}, micro, {}}, ranks)),
              std::tuple(micro * ranks, micro, 1));
  }
}

TEST(BatchSizes, RefuseWhatCannotHold) {
  EXPECT_TRUE(fails_with("multiple of 6", [] { derive_batch_sizes({16, 2, {}}, 3); }));
  EXPECT_TRUE(fails_with("makes 8", [] { derive_batch_sizes({16, 2, 2}, 2); }));
  EXPECT_TRUE(fails_with("no batch size", [] { derive_batch_sizes({{}, {}, 2}, 2); }));
  EXPECT_TRUE(
      fails_with("2^40", [] { derive_batch_sizes({{}, int64_t{1} << 39, int64_t{1} << 39}, 2); }));
}

}  // namespace
}  // namespace deepshard::testing
