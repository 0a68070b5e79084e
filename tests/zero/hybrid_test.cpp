#include <deepshard/tests/engine/trainee.h>
#include <deepshard/tests/zero/tower.h>
#include <fmt/ranges.h>

#include <random>

namespace deepshard::testing {
namespace {

class RanksHybrid : public ::testing::Test {
 protected:
  void SetUp() override {
    if (world().size() < 4 || world().size() % 2 != 0) GTEST_SKIP();
  }

  static Settings hybrid(int stage) {
    return (stage == 3 ? stage_three() : Settings{zero_key("stage", stage)}) +
           Settings{zero_key("zero_hpz_partition_size", 2)};
  }
};

TEST_F(RanksHybrid, EqualsPlainTrainingUnderRandomSettings) {
  const Scratch scratch;
  std::mt19937 random(1);
  const auto one_of = [&](const Settings& choices) { return choices[random() % choices.size()]; };
  for (int trial = 0; trial < 24; ++trial) {
    const Settings settings =
        hybrid(1 + trial % 3) +
        Settings{
            one_of(
                {adamw()[0], R"(optimizer={"type": "Lamb", "params": {"lr": 0.05, "eps": 1e-4}})"}),
            one_of({"gradient_clipping=0", "gradient_clipping=0.1"}),
            one_of({"gradient_accumulation_steps=1", "gradient_accumulation_steps=3"}),
            one_of({"zero_optimization.overlap_comm=true", "zero_optimization.overlap_comm=false"}),
            one_of({zero_key("reduce_bucket_size", 64), offload_to_disk("optimizer", scratch),
                    "deepshard.replica_check_interval=1"})};
    SCOPED_TRACE(fmt::format("{}", fmt::join(settings, " ")));
    Twins(std::array{make_mlp, make_tied, make_odd_sizes, make_stateful}[trial % 4], settings)
        .train(4);
  }
}

TEST_F(RanksHybrid, PassesMayFollowTheSumOverTheReplicas) {
  for (int stage = 1; stage <= 3; ++stage) {
    Twins twins(make_mlp, hybrid(stage) + Settings{"gradient_accumulation_steps=2"});
    const std::vector<int64_t> sizes(world().size(), 4);
    double sum = twins.backward(sizes);
    twins.engine.gradient(twins.net->parameters()[0]);
    twins.engine.step();
    for (int i = 0; i < 2; ++i) sum += twins.backward(sizes);
    twins.expect_update(twins.engine.step(), sum, 2.0 * world().size());
    // A step that comes early has had no last pass.
    sum = twins.backward(sizes);
    twins.expect_update(twins.engine.flush(), sum, world().size());
  }
}

TEST_F(RanksHybrid, EachGroupHoldsAllTheState) {
  TowerRun run(hybrid(3) + adamw());
  run.train(1);
  EXPECT_EQ(run.engine.mesh().shard().rank(), world().rank() % 2);
  EXPECT_EQ(run.engine.mesh().replica().rank(), world().rank() / 2);
  const MemoryReport report = run.engine.memory_report();
  EXPECT_NEAR(report(MemoryKind::optimizer).now, 8 * Tower::kElements / 2, Tower::kElements / 10);
  EXPECT_NEAR(report(MemoryKind::weights).now, 4 * Tower::kElements / 2, Tower::kElements / 10);
}

TEST_F(RanksHybrid, CheckpointsMoveToAndFromFullSharding) {
  const SharedScratch scratch;
  for (int stage = 1; stage <= 3; ++stage) {
    const std::array layouts{hybrid(stage) + adamw(), stage_three() + adamw()};
    for (const size_t first : {0, 1}) {
      const std::string folder = scratch / fmt::format("{}-{}", stage, first);
      Trainee saving(make_odd_sizes, layouts[first]);
      saving.train(1, 2);
      saving.save(folder);
      Trainee loading(make_odd_sizes, layouts[1 - first], 7);
      loading.engine.load(folder);
      EXPECT_TRUE(identical(loading.weights(), saving.weights()));
      saving.train(3, 4);
      loading.train(3, 4);
      const auto expected = saving.weights();
      for (size_t i = 0; const at::Tensor& weight : loading.weights())
        EXPECT_TRUE(close(weight, expected[i++], 1e-5));
    }
  }
}

}  // namespace
}  // namespace deepshard::testing
