// These tests check the allocator's counts as well as the engine's.
#include <deepshard/tests/zero/tower.h>

namespace deepshard::testing {
namespace {

using enum MemoryKind;

constexpr double kLayerBytes = 4.0 * Tower::kLayer;
constexpr double kModelBytes = 4 * Tower::kElements;

double held(const MemoryReport& report, MemoryTier tier) {
  return static_cast<double>(report(weights, tier).now + report(gradients, tier).now +
                             report(optimizer, tier).now);
}

Settings frugal() {
  return {R"(optimizer={"type": "AdamW"})", zero_key("reduce_bucket_size", Tower::kLayer),
          zero_key("stage3_max_live_parameters", 2 * Tower::kLayer)};
}

TEST(RanksMemory, EachStageHoldsOnlyItsShard) {
  for (const bool narrow : {false, true}) {
    for_each_stage([&](const Settings& stage) {
      const auto others = static_cast<double>(take_device_usage().live);
      TowerRun run(stage + frugal() +
                   Settings{"gradient_accumulation_steps=2",
                            zero_key("overlap_comm", narrow ? 0 : 1),
                            narrow ? "bf16.enabled=true" : "bf16.enabled=false"});
      take_device_usage();
      run.train(4);
      const int64_t number = run.engine.config().zero.stage;
      const auto bytes = [&](double each, int64_t sharded_from) {
        return each * Tower::kElements / (number >= sharded_from ? world().size() : 1);
      };
      const double own = narrow ? 2 : 4;
      const double state = bytes(own, 3) + bytes(own, 2) + bytes(16 - 2 * own, 1);
      const MemoryReport report = run.engine.memory_report();
      EXPECT_NEAR(held(report, MemoryTier::device), state, state / 100);
      EXPECT_NEAR(report(gradients).now, bytes(own, 2), state / 100);
      EXPECT_LE(report(gradients).peak, report(gradients).now + 3.1 * kLayerBytes);
      // Shared parameters are in a mapping of their own, of which a rank's share is the formula's.
      const bool mapped = number == 3 && world().size() > 1 && !gathers_in_lockstep();
      const double peak =
          static_cast<double>(take_device_usage().peak) - others + (mapped ? bytes(own, 3) : 0);
      EXPECT_GE(peak, state);
      EXPECT_LE(peak, 1.02 * state + (test_device().is_cpu() ? 6 : 14) * kLayerBytes);
    });
  }
}

TEST(RanksMemory, AModelIsBuiltStraightIntoShardsOfRankZerosValues) {
  at::manual_seed(0);
  const Tower whole;
  at::manual_seed(world().rank());
  const auto others = static_cast<double>(take_device_usage().live);
  TowerRun run(stage_three() + Settings{zero_key("stage3_max_live_parameters", Tower::kLayer)});
  // Plain SGD has no state, which leaves the shards of the parameters and of the gradients.
  EXPECT_LE(static_cast<double>(take_device_usage().peak) - others,
            2 * kModelBytes / world().size() + 6 * kLayerBytes);
  run.engine.with_whole_weights(
      [&] { EXPECT_TRUE(identical(run.tower->parameters(), whole.parameters())); });
}

TEST(RanksMemory, OffloadEmptiesTheDevice) {
  const Scratch scratch;
  for (const bool disk : {true, false}) {
    if (!disk && test_device().is_cpu()) continue;
    const Settings offload =
        disk ? Settings{offload_to_disk("optimizer", scratch), offload_to_disk("param", scratch)}
             : Settings{"zero_optimization.offload_optimizer.device=cpu",
                        "zero_optimization.offload_param.device=cpu"};
    const auto others = static_cast<double>(take_device_usage().live);
    TowerRun run(stage_three() + frugal() + offload);
    run.train(2);
    EXPECT_LE(static_cast<double>(take_device_usage().peak) - others, 16 * kLayerBytes);
    const double state = 4 * kModelBytes / world().size();
    EXPECT_EQ(held(run.engine.memory_report(), MemoryTier::device), 0);
    EXPECT_NEAR(held(run.engine.memory_report(), disk ? MemoryTier::disk : MemoryTier::host), state,
                state / 100);
    EXPECT_TRUE(std::filesystem::is_empty(scratch / ""));
  }
}

TEST(RanksMemory, EachOfStageThreesLimitsActs) {
  const auto whole_layers = [](const Settings& settings) {
    const Scratch scratch;
    TowerRun run(stage_three() +
                 Settings{offload_to_disk("param", scratch),
                          zero_key("stage3_prefetch_bucket_size", 0),
                          zero_key("stage3_max_reuse_distance", 0)} +
                 settings);
    run.train(2);
    return std::round(static_cast<double>(run.engine.memory_report()(weights).peak) / kLayerBytes);
  };
  const int64_t layer = Tower::kLayer + 200;  // with padding
  EXPECT_EQ(whole_layers({}), 1);
  EXPECT_EQ(whole_layers({zero_key("stage3_prefetch_bucket_size", 1)}), 2);
  EXPECT_EQ(whole_layers({zero_key("stage3_prefetch_bucket_size", 3 * Tower::kLayer)}), 4);
  EXPECT_EQ(whole_layers({zero_key("stage3_max_reuse_distance", 10 * layer)}), 6);
  // Backward does not read the first layer's weight.
  EXPECT_EQ(whole_layers({zero_key("stage3_max_reuse_distance", 1000 * layer)}),
            Tower::kLayers - 1);
  EXPECT_EQ(whole_layers({zero_key("stage3_max_reuse_distance", 1000 * layer),
                          zero_key("stage3_prefetch_bucket_size", 1000 * layer),
                          zero_key("stage3_max_live_parameters", 7 * layer)}),
            7);
  EXPECT_EQ(whole_layers({zero_key("stage3_param_persistence_threshold", layer)}), Tower::kLayers);
  EXPECT_EQ(whole_layers({zero_key("stage3_param_persistence_threshold", layer),
                          zero_key("stage3_model_persistence_threshold", 5 * layer)}),
            6);
}

TEST(Memory, SubGroupsBoundTheOptimizerStepsBuffers) {
  const Scratch scratch;
  const auto peak_in_update = [&](int64_t size) {
    TowerRun run({R"(optimizer={"type": "AdamW"})", offload_to_disk("optimizer", scratch),
                  zero_key("sub_group_size", size)});
    run.engine.backward(run.engine.forward(&Net::loss, run.tower, samples(2, 1)));
    const int64_t before = take_device_usage().live;
    run.engine.step();
    return take_device_usage().peak - before;
  };
  for (const int64_t size : {10'000, 100'000})
    EXPECT_NEAR(peak_in_update(size), size * 3 * 2 * 4, size);
}

TEST(RanksMemory, AFactoryThatWouldLoseItsOwnTensorIsRefused) {
  if (world().size() == 1) GTEST_SKIP();
  at::Tensor own_data;
  const auto factory = [&](const Mesh&) {
    own_data = at::full({100'000}, world().rank());
    return std::make_shared<Tower>();
  };
  EXPECT_TRUE(fails_with("outside the factory", [&] {
    const Engine engine(factory, config_with(stage_three() + frugal()), quiet());
  }));
}

}  // namespace
}  // namespace deepshard::testing
