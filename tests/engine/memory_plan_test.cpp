#include <deepshard/config_schemas/resolve.h>
#include <deepshard/launcher/train/memory_check.h>
#include <deepshard/models/architecture.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

double planned(const engine::MemoryPlan& plan, std::string_view kind) {
  double bytes = 0;
  for (const auto& row : plan.rows) bytes += row.kind == kind ? row.bytes : 0;
  return bytes;
}

TEST(RanksMemoryPlan, AgreesWithTheEngine) {
  const models::Gpt2Config shape{4, 128, 4, 128, 500, 0, 0, 0};
  for (const char* option : {"bf16.enabled=false", "bf16.enabled=true"}) {
    for_each_stage([&](const Settings& stage) {
      const auto model = models::Architecture(shape).make({});
      Engine engine(model, config_with(stage + Settings{option, R"(optimizer={"type": "AdamW"})"}),
                    quiet());
      const auto plan = engine::plan_memory(engine.config(), models::shape_of(shape, 128),
                                            {world().size(), 1, 128});
      const MemoryReport report = engine.memory_report();
      for (const auto& [name, kind] : {std::pair{"weights", MemoryKind::weights},
                                       {"gradients", MemoryKind::gradients},
                                       {"optimizer", MemoryKind::optimizer}}) {
        EXPECT_NEAR(planned(plan, name), report(kind).now, 0.01 * report(kind).now) << name;
      }
    });
  }
}

TEST(MemoryPlan, ScalesToAnyModelAndSuggestsWhatWouldFit) {
  for (const double weights : {1e6, 1.24e8, 7e9, 1e12, 1e15})
    EXPECT_NEAR(models::shape_of(models::gpt2_like(weights), 1).total(), weights, weights / 100);
  const auto shape = models::shape_of(models::gpt2_like(7.5e9), 1024);
  const auto config = [](int stage) {
    return resolve(config_with({"bf16.enabled=true", R"(optimizer={"type": "Adam"})",
                                "zero_optimization.stage=" + std::to_string(stage)}),
                   {.world_size = 64})
        .config;
  };
  for (const auto& [stage, gigabytes] : {std::pair{0, 120.0}, {1, 31.4}, {2, 16.6}, {3, 1.9}}) {
    const auto plan = engine::plan_memory(config(stage), shape, {64, 8, 1024, true});
    EXPECT_NEAR(planned(plan, "weights") + planned(plan, "gradients") + planned(plan, "optimizer"),
                gigabytes * 1e9, 1e8);
    EXPECT_NEAR(plan.sent_per_step, (stage == 3 ? 3 : 2) * 15e9, 2.5e9);
  }
  EXPECT_TRUE(fails_with("offload_optimizer on nvme", [&] {
    launcher::require_memory(config(2), shape, {2, 1, 1024}, 2, 40e9);
  }));
  EXPECT_NO_THROW(launcher::require_memory(config(2), shape, {2, 1, 1024}, 2, 400e9));
}

TEST(MemoryPlan, ChargesAttentionAsEachDevicesKernelHoldsIt) {
  const auto activations = [](const engine::ModelShape& shape, bool accelerator) {
    return planned(engine::plan_memory(resolve(config_with({}), {.world_size = 1}).config, shape,
                                       {1, 1, 1024, accelerator}),
                   "activations");
  };
  const auto plain = models::shape_of(models::Gpt2Config{12, 768, 12, 1024, 256, 0, 0, 0}, 1024);
  const auto dropping =
      models::shape_of(models::Gpt2Config{12, 768, 12, 1024, 256, 0, 0.1, 0}, 1024);
  EXPECT_GT(activations(dropping, false), 3 * activations(plain, false));
  EXPECT_EQ(activations(dropping, true), activations(plain, true));
}

}  // namespace
}  // namespace deepshard::testing
