#include <deepshard/config_schemas/resolve.h>
#include <deepshard/launcher/train/memory_check.h>
#include <deepshard/models/architecture.h>
#include <deepshard/models/presets.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

double planned(const engine::MemoryPlan& plan, std::string_view kind) {
  double bytes = 0;
  for (const auto& row : plan.rows) bytes += row.kind == kind ? row.bytes : 0;
  return bytes;
}

TEST(RanksMemoryPlan, AgreesWithTheEngine) {
  for (const auto& [option, has_lora] : {std::pair{"bf16.enabled=false", false},
                                         {"bf16.enabled=true", false},
                                         {"bf16.enabled=true", true}}) {
    models::Architecture shape(models::gpt2_json({4, 128, 4, 128, 500}));
    if (has_lora) shape.add_lora({.rank = 64});
    for_each_stage([&](const Settings& stage) {
      const auto model = shape.make({});
      Engine engine(model, config_with(stage + Settings{option, R"(optimizer={"type": "AdamW"})"}),
                    quiet());
      const auto plan =
          engine::plan_memory(engine.config(), shape.shape(128), {world().size(), 1, 128});
      const MemoryReport report = engine.memory_report();
      for (const auto& [name, kind] : {std::pair{"weights", MemoryKind::weights},
                                       {"gradients", MemoryKind::gradients},
                                       {"optimizer", MemoryKind::optimizer}}) {
        if (has_lora && kind == MemoryKind::weights) continue;  // the report omits frozen ones
        EXPECT_NEAR(planned(plan, name), report(kind).now, 0.01 * report(kind).now) << name;
      }
    });
  }
}

TEST(MemoryPlan, ScalesToAnyModelAndSuggestsWhatWouldFit) {
  for (const double weights : {1e6, 1.24e8, 7e9, 1e12, 1e15})
    EXPECT_NEAR(models::Architecture(models::gpt2_like(weights)).shape(1).total(), weights,
                weights / 100);
  const auto shape = models::Architecture(models::gpt2_like(7.5e9)).shape(1024);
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
  }
  EXPECT_TRUE(fails_with("offload_optimizer on nvme", [&] {
    launcher::require_memory(config(2), shape, {2, 1, 1024}, 2, 40e9);
  }));
  EXPECT_NO_THROW(launcher::require_memory(config(2), shape, {2, 1, 1024}, 2, 400e9));
}

TEST(MemoryPlan, ChargesAttentionAsEachDevicesKernelHoldsIt) {
  const auto activations = [](const engine::ModelShape& shape, bool accelerator,
                              const Settings& settings = {}) {
    return planned(engine::plan_memory(resolve(config_with(settings), {.world_size = 1}).config,
                                       shape, {1, 1, 1024, accelerator}),
                   "activations");
  };
  Json described = models::gpt2_json({12, 768, 12, 1024, 256});
  const auto plain = models::Architecture(described).shape(1024);
  described["attn_pdrop"] = 0.1;
  const auto dropping = models::Architecture(described).shape(1024);
  const Settings unfused{"deepshard.cpu.fused_kernels=false"};
  EXPECT_GT(activations(dropping, false, unfused), 3 * activations(plain, false, unfused));
  EXPECT_EQ(activations(dropping, false), activations(plain, false));
  EXPECT_EQ(activations(dropping, true), activations(plain, true));
}

}  // namespace
}  // namespace deepshard::testing
