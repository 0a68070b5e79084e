#include <deepshard/launcher/dataset.h>
#include <deepshard/launcher/sample_order.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>

#include <algorithm>
#include <numeric>

namespace deepshard::testing {
namespace {

std::vector<int64_t> epoch_of(const launcher::SampleOrder& order, int64_t samples, int64_t epoch) {
  std::vector<int64_t> seen(samples);
  for (int64_t i = 0; i < samples; ++i) seen[i] = order[epoch * samples + i];
  return seen;
}

TEST(SampleOrder, EveryEpochVisitsEverySampleOnceInANewOrder) {
  for (int64_t samples = 1; samples < 300; samples += 1 + samples / 16) {
    std::vector<int64_t> all(samples);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(epoch_of({samples, std::nullopt}, samples, 2), all);
    std::set<std::vector<int64_t>> orders{all};
    for (const uint64_t seed : {0, 1}) {
      for (const int64_t epoch : {0, 1}) {
        std::vector<int64_t> seen = epoch_of({samples, seed}, samples, epoch);
        orders.insert(seen);
        std::ranges::sort(seen);
        ASSERT_EQ(seen, all);
      }
    }
    EXPECT_TRUE(samples < 12 || orders.size() == 5) << samples;
  }
}

TEST(Dataset, SamplesOverlapByOneTokenAndTheLastAreHeldOut) {
  const Scratch scratch;
  const launcher::Dataset data(scratch.write("text", "abcdefghijk\xC3\xA9z"), 3, 0.25, 256);
  EXPECT_EQ(data.training_samples(), 3);
  EXPECT_EQ(data.held_out_samples(), 1);
  const launcher::Batch batch = data.read(std::vector<int64_t>{1, 3});
  const auto tokens = [](const at::Tensor& t) {
    return std::vector(t.data_ptr<int64_t>(), t.data_ptr<int64_t>() + t.numel());
  };
  EXPECT_EQ(tokens(batch.inputs), (std::vector<int64_t>{'d', 'e', 'f', 'j', 'k', 0xC3}));
  EXPECT_EQ(tokens(batch.targets), (std::vector<int64_t>{'e', 'f', 'g', 'k', 0xC3, 0xA9}));
}

TEST(Dataset, RefusesWhatIsNotTokens) {
  const Scratch scratch;
  const auto open = [&](std::string_view bytes, int64_t vocabulary) {
    const launcher::Dataset data(scratch.write("text", bytes), 2, 0, vocabulary);
  };
  EXPECT_TRUE(fails_with("gzip", [&] { open("\x1F\x8B\x08 and more", 256); }));
  EXPECT_TRUE(fails_with("byte 122 at offset 2", [&] { open("abzab", 100); }));
}

}  // namespace
}  // namespace deepshard::testing
