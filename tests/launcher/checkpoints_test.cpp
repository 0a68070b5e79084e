#include <deepshard/storage/safetensors.h>
#include <deepshard/tests/launcher/saving_run.h>

namespace deepshard::testing {
namespace {

using CommandCheckpoints = SavingRun;

TEST_F(CommandCheckpoints, AResumeEqualsTheUnbrokenRunBitForBit) {
  for (const std::string stage : {"0", "1", "2", "3"}) {
    Words settings{"--set", "zero_optimization.stage=" + stage, "--set",
                   R"(fp16={"enabled": true, "initial_scale_power": 19, "loss_scale_window": 3})"};
    const auto expected = train(2, command("whole" + stage, 12, settings));
    train(2, command(stage, 5, settings));
    settings.emplace_back("--resume");
    EXPECT_EQ(train(2, command(stage, 12, settings)), expected);
    EXPECT_TRUE(state_of(stage) == state_of("whole" + stage));
  }
}

TEST_F(CommandCheckpoints, ATensorSplitResumesAndExportsAsAnyOther) {
  if (!has_mpi()) GTEST_SKIP();
  std::filesystem::copy(
      source_file("tests/reference/model"), scratch / "model",
      std::filesystem::copy_options::overwrite_existing | std::filesystem::copy_options::recursive);
  const auto expected = train(1, command("whole", 9));
  train(4,
        command("run", 3,
                {"--set", "tensor_parallel.autotp_size=2", "--set", "zero_optimization.stage=3"}));
  train(2, command("run", 6, {"--resume"}));
  const auto rows =
      train(4, command("run", 9, {"--resume", "--set", "tensor_parallel.autotp_size=4"}));
  ASSERT_EQ(rows.size(), 9);
  EXPECT_NEAR(rows.back()["loss"], expected.back()["loss"], 2e-5);

  for (const std::string run : {"whole", "run"})
    ASSERT_EQ(run_program("deepshard", {"export", scratch / run, scratch / (run + "-out")}).status,
              0);
  const auto ours = storage::read_safetensors(scratch / "run-out/model.safetensors");
  for (const auto& [name, tensor] :
       storage::read_safetensors(scratch / "whole-out/model.safetensors")) {
    // The keys' bias has no true gradient, so Adam moves it by rounding errors alone.
    EXPECT_TRUE(close(ours.at(name), tensor, name.ends_with("c_attn.bias") ? 1 : 1e-3)) << name;
  }
  EXPECT_TRUE(refuses("not an empty folder", {"export", scratch / "run", scratch / "run-out"}));
  std::filesystem::remove_all(scratch / "model");
  std::filesystem::rename(scratch / "run-out", scratch / "model");
  EXPECT_LT(train(1, command("next", 1)).front()["loss"], expected.front()["loss"]);
}

TEST_F(CommandCheckpoints, NothingIsOverwrittenOrRestartedUnasked) {
  EXPECT_TRUE(refuses("--resume-if-present", command("run", 4, {"--resume"})));
  train(1, command("run", 4, {"--resume-if-present", "--save-every", "1", "--keep-last", "2"}));
  EXPECT_TRUE(refuses("already holds a run", command("run", 4)));
  EXPECT_TRUE(refuses("--seed 0, not 1", command("run", 6, {"--resume", "--seed", "1"})));
  EXPECT_TRUE(refuses("already at step 4", command("run", 3, {"--resume"})));
  EXPECT_EQ(train(1, command("run", 4, {"--resume"})).size(), 4);
  const std::string usual = std::exchange(data, scratch.write("other", read_file(data) + "."));
  EXPECT_TRUE(refuses("other data", command("run", 6, {"--resume"})));
  data = usual;

  std::filesystem::resize_file(scratch / "run/0004-step-4/rank-0.safetensors", 100);
  const Outcome listing = run_program("deepshard", {"inspect", scratch / "run", "--json"});
  EXPECT_EQ(listing.status, 1);
  const Json saves = Json::parse(listing.out)["saves"];
  ASSERT_EQ(saves.size(), 2);
  EXPECT_EQ(saves[0]["step"], 3);
  EXPECT_TRUE(contains(saves[1]["damage"].get<std::string>(), "rank-0.safetensors has 100 bytes"));
  EXPECT_TRUE(refuses("0003-step-3", command("run", 6, {"--resume"})));
  EXPECT_EQ(train(1, command("run", 6, {"--resume-from", scratch / "run/0003-step-3"})).size(), 6);

  train(1, command("run", 1, {"--overwrite"}));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch / "run"), {}), 1);
}

TEST_F(CommandCheckpoints, ADivergedRunKeepsItsGoodCheckpoint) {
  train(1, command("run", 2));
  const std::string good = state_of("run");
  EXPECT_TRUE(
      refuses("diverged", command("run", 50,
                                  {"--resume", "--save-every", "1", "--keep-last", "1", "--set",
                                   "scheduler=null", "--set", "optimizer.params.lr=1e300"})));
  EXPECT_TRUE(
      refuses("no finite loss", command("run", 3,
                                        {"--resume", "--keep-last", "1", "--set", "scheduler=null",
                                         "--set", "optimizer.params.lr=1e30"})));
  EXPECT_TRUE(state_of("run") == good);
}

TEST_F(CommandCheckpoints, AForkIsARunOfItsOwn) {
  train(1, command("base", 2));
  train(1, command("fork", 4, {"--resume-from", scratch / "base"}));
  EXPECT_EQ(read_json_lines(scratch / "metrics").size(), 4);
  EXPECT_TRUE(
      refuses("already holds a run", command("fork", 3, {"--resume-from", scratch / "base"})));
  EXPECT_TRUE(refuses(
      "would overwrite the input",
      command("fork", 5,
              {"--resume", "--set", "deepshard.timeline.path=" + scratch / "config.json"})));
  train(1, command("fork", 3, {"--resume-from", scratch / "base", "--overwrite"}));
  EXPECT_FALSE(std::filesystem::exists(scratch / "fork/0001-step-4"));
}

}  // namespace
}  // namespace deepshard::testing
