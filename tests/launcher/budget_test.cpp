// The command's memory budget, held to the resident set that the system reports.
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>

#include <fstream>
#include <regex>

namespace deepshard::testing {
namespace {

/// In MiB.
int smallest_budget_in(const Outcome& refused) {
  EXPECT_EQ(refused.status, 1);
  std::smatch named;
  EXPECT_TRUE(std::regex_search(refused.error, named, std::regex(R"(can be met is .(\d+)MiB)")))
      << refused.error;
  return std::stoi(named[1]);
}

TEST(CommandBudget, APipelineStaysInsideAndTrainsAlike) {
  if (!has_mpi()) GTEST_SKIP();
  const Scratch scratch;
  std::filesystem::create_directory(scratch / "model");
  std::ofstream(scratch / "model/config.json")
      << R"({"model_type": "gpt2", "n_layer": 8, "n_embd": 64, "n_head": 1, "vocab_size": 256, "attn_pdrop": 0})";
  std::ofstream(scratch / "config.json") << R"({"train_micro_batch_size_per_gpu": 16,
      "gradient_accumulation_steps": 2, "optimizer": {"type": "AdamW"}, "pipeline": {"stages": 2}})";
  const auto train = [&](const std::string& setting) {
    return run_program(
        "deepshard",
        {"train", "--device=cpu", "--config", scratch / "config.json", "--model", scratch / "model",
         "--data", source_file("tests/reference/text.txt"), "--seq-len=256", "--steps=4",
         "--metrics", scratch / "metrics", "--set", setting},
        2);
  };
  const auto losses = [&] {
    std::vector<double> all;
    for (const Json& row : read_json_lines(scratch / "metrics")) all.push_back(row["loss"]);
    return all;
  };

  const int budget = smallest_budget_in(train("deepshard.memory_budget=10MB")) + 60;

  const Outcome outcome = train(fmt::format("deepshard.memory_budget={}MiB", budget));
  const std::string said = outcome.out + outcome.error;
  ASSERT_EQ(outcome.status, 0) << said;
  EXPECT_TRUE(contains(said, "stage 0: recompute"));
  EXPECT_TRUE(contains(said, "stage 0: keep"));
  std::smatch peak;
  ASSERT_TRUE(std::regex_search(said, peak, std::regex(R"(step 4/4 .* (\d+) MiB)"))) << said;
  EXPECT_LE(std::stoi(peak[1]), budget);
  EXPECT_FALSE(contains(said, "warning"));
  const std::vector<double> budgeted = losses();
  ASSERT_EQ(train("deepshard.pipeline.checkpoint=never").status, 0);
  EXPECT_EQ(budgeted, losses());
}

TEST(CommandBudget, WhatVerifyHasUsedDoesNotCount) {
  const auto smallest = [](int verified) {
    const Outcome outcome = run_program(
        "deepshard",
        {"train", "--device=cpu", "--config", source_file("examples/ds_config.json"),
         "--model=gpt2-nano", "--data", source_file("tests/reference/text.txt"), "--steps=5",
         fmt::format("--verify={}", verified), "--set=deepshard.memory_budget=1MB"});
    return smallest_budget_in(outcome);
  };
  const int plain = smallest(0);
  EXPECT_NEAR(smallest(1), plain, 0.15 * plain);
}

}  // namespace
}  // namespace deepshard::testing
