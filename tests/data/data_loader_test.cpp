#include <ATen/ATen.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/data.h>
#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/support/expect.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/transforms/stack.h>

#include <random>

namespace deepshard::testing {
namespace {

using Rounds = std::vector<std::vector<int64_t>>;

Settings batches_of(int64_t micro, int64_t accumulation) {
  return {fmt::format("train_micro_batch_size_per_gpu={}", micro),
          fmt::format("gradient_accumulation_steps={}", accumulation)};
}

/// This rank's micro-batches, in each of two epochs.
std::array<Rounds, 2> load_twice(int64_t count, const Engine& engine,
                                 const DataOptions& options = {}) {
  namespace data = torch::data;
  const auto loader = make_data_loader(data::datasets::TensorDataset(at::arange(count))
                                           .map(data::transforms::Stack<data::TensorExample>()),
                                       engine, options);
  std::array<Rounds, 2> epochs;
  for (Rounds& epoch : epochs) {
    for (const data::TensorExample& batch : *loader)
      epoch.emplace_back(batch.data.data_ptr<int64_t>(),
                         batch.data.data_ptr<int64_t>() + batch.data.numel());
  }
  return epochs;
}

/// How often all ranks together got each sample in those rounds.
at::Tensor tensors(int64_t count, std::span<const std::vector<int64_t>> rounds,
                   const Group& ranks) {
  at::Tensor seen = at::zeros({count}, at::kLong);
  for (const auto& batch : rounds) {
    for (const int64_t sample : batch) ++seen.data_ptr<int64_t>()[sample];
  }
  ranks.all_reduce(seen);
  return seen;
}

TEST(RanksDataLoader, AnEpochHasEverySampleOnceOnEquallyManyMicroBatches) {
  std::mt19937 random(15);
  for (const auto& [micro, accumulation] : {std::pair{4, 8}, {1, 3}, {2, 1}, {3, 2}}) {
    const Trainee trainee(make_mlp, batches_of(micro, accumulation));
    for (int trial = 0; trial < 12; ++trial) {
      const int64_t count =
          trial == 0 ? 100
                     : world().size() + static_cast<int64_t>(random() % (uint64_t{12} * trial));
      SCOPED_TRACE(fmt::format("{} samples, {} x {}", count, micro, accumulation));
      const auto epochs = load_twice(count, trainee.engine, {.seed = 3});
      for (const Rounds& epoch : epochs) {
        EXPECT_TRUE(identical(tensors(count, epoch, world()), at::ones({count}, at::kLong)));
        const auto lengths =
            comm::gather_numbers(world(), std::array{std::ssize(epoch)}, "lengths");
        EXPECT_EQ(std::ranges::min(lengths), std::ranges::max(lengths));
        for (const auto& batch : epoch)
          EXPECT_LE(std::ssize(batch), std::max(micro, world().size() > 1 ? 2 : 1));
      }
      // A resume in the second epoch goes on where the engine's count of samples says.
      const int64_t rounds = std::ssize(epochs[0]) + std::ssize(epochs[1]) / 2;
      EXPECT_EQ(load_twice(count, trainee.engine,
                           {.seed = 3, .start = rounds * micro * world().size()})[0],
                Rounds(epochs[1].begin() + std::ssize(epochs[1]) / 2, epochs[1].end()));
    }
  }
}

TEST(RanksDataLoader, AStepsSamplesDoNotDependOnTheRanksEvenInTheTail) {
  const int64_t ranks = world().size();
  const Trainee spread(make_mlp, batches_of(3, 2));
  const Trainee alone(make_mlp, batches_of(3, 2 * ranks), 0, {.world = Group()});
  for (int64_t count = 6 * ranks; count < 13 * ranks; ++count) {
    const Rounds ours = load_twice(count, spread.engine)[1];
    const Rounds theirs = load_twice(count, alone.engine)[1];
    ASSERT_EQ(ours.size() % 2, 0);
    ASSERT_EQ(ours.size() * ranks, theirs.size());
    for (size_t update = 0; update < ours.size() / 2; ++update) {
      EXPECT_TRUE(identical(
          tensors(count, std::span(ours).subspan(2 * update, 2), world()),
          tensors(count, std::span(theirs).subspan(2 * ranks * update, 2 * ranks), Group())));
    }
  }
}

TEST(RanksDataLoader, NoMicroBatchIsLessThanHalfFull) {
  const Trainee trainee(make_mlp, batches_of(4, 3));
  const int64_t update = int64_t{12} * world().size();
  for (int64_t count = update; count < 2 * update; ++count) {
    const auto epochs = load_twice(count, trainee.engine);
    for (const auto& batch : epochs[0]) EXPECT_GE(batch.size(), 2) << count;
  }
}

TEST(RanksDataLoader, DroppingTheTailIsOptIn) {
  const Trainee trainee(make_mlp, batches_of(4, 2) + Settings{"dataloader_drop_last=true"});
  const int64_t count = 8 * world().size() + 5;
  EXPECT_EQ(tensors(count, load_twice(count, trainee.engine)[0], world()).sum().item<int64_t>(),
            count - 5);
}

}  // namespace
}  // namespace deepshard::testing
