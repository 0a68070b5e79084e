#include <deepshard/config_schemas/resolve.h>
#include <deepshard/config_schemas/schedule.h>
#include <deepshard/tests/support/files.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>

namespace deepshard::testing {
namespace {

Config scheduled(std::string_view type, std::string_view params) {
  const Resolution resolution = resolve(
      ConfigSource::from_text(fmt::format(
          R"({{"train_batch_size": 1, "optimizer": {{"type": "Adam", "params": {{"lr": 1}}}},
               "scheduler": {{"type": "{}", "params": {{{}}}}}}})",
          type, params)),
      {});
  EXPECT_TRUE(resolution.valid()) << params;
  return resolution.config;
}

double lr_at(const Config& c, int64_t update) {
  return config::hyperparams_at(c.optimizer, c.scheduler, update).lr;
}

void expect_rates(const Config& config, const std::vector<double>& rates) {
  for (int64_t i = 0; i < std::ssize(rates); ++i) {
    EXPECT_NEAR(lr_at(config, i + 1), rates[i], 1e-12) << "step " << i + 1;
  }
}

TEST(Schedule, EqualsTheLearningRatesRecordedFromDeepSpeed) {
  for (const auto& entry :
       std::filesystem::directory_iterator(source_file("tests/reference/cases"))) {
    const Config config = resolve(entry.path() / "ds_config.json", {.world_size = 2}).config;
    for (const Json& row : read_json_lines(entry.path() / "expected.jsonl")) {
      const double expected = row["lr"];
      EXPECT_NEAR(lr_at(config, row["step"]), expected, expected * 1e-9) << entry.path();
    }
  }
}

TEST(Schedule, KeepsDeepSpeedsOddities) {
  expect_rates(scheduled("WarmupLR", R"("warmup_num_steps": 1)"), {0, 0, 1, 1});
  expect_rates(scheduled("WarmupDecayLR", R"("warmup_num_steps": 2, "total_num_steps": 4)"),
               {0, 0, 1e-3, 1e-3, 5e-4, 0, 0});
  expect_rates(scheduled("WarmupCosineLR", R"("warmup_num_steps": 2, "total_num_steps": 4,
                         "warmup_min_ratio": 0.5, "cos_min_ratio": 0.2, "warmup_type": "linear")"),
               {0, 0.5, 0.75, 0.6, 0.2, 0.2});
  expect_rates(scheduled("LRRangeTest", R"("lr_range_test_min_lr": 1, "lr_range_test_step_size": 2,
                         "lr_range_test_staircase": true)"),
               {1, 1, 2, 2, 3});
  expect_rates(
      scheduled("OneCycle", R"("cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2,
                         "decay_step_size": 1, "decay_lr_rate": 1)"),
      {1, 2, 3, 2, 1, 0.5, 1.0 / 3});
}

TEST(Schedule, RisesOnceAndFallsOnceWithinItsBounds) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const auto up = 1 + random() % 20;
    const auto down = random() % 30;
    const std::string warmup = fmt::format(R"("warmup_num_steps": {}, "warmup_type": "{}")", up,
                                           trial % 2 == 0 ? "log" : "linear");
    for (const Config& config :
         {scheduled("WarmupLR", warmup),
          scheduled("WarmupDecayLR", fmt::format(R"({}, "total_num_steps": {})", warmup, down)),
          scheduled("WarmupCosineLR", fmt::format(R"({}, "total_num_steps": {})", warmup, down)),
          scheduled("OneCycle", fmt::format(R"("cycle_min_lr": 0.1, "cycle_max_lr": 1,
              "cycle_first_step_size": {}, "cycle_second_step_size": {}, "cycle_first_stair_count": {})",
                                            up, down, trial % 4))}) {
      bool fallen = false;
      for (int64_t update = 1; update < 70; ++update) {
        const double now = lr_at(config, update);
        const double next = lr_at(config, update + 1);
        ASSERT_TRUE(now >= 0 && now <= 1 + 1e-12) << trial;
        ASSERT_FALSE(fallen && next > now + 1e-12) << trial;
        fallen |= next < now - 1e-12;
      }
    }
  }
}

}  // namespace
}  // namespace deepshard::testing
