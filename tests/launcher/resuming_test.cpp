// What a resume takes over, and what it notices.
#include <deepshard/checkpoints/folder.h>
#include <deepshard/tests/launcher/saving_run.h>
#include <fmt/ranges.h>

#include <csignal>
#include <fstream>

namespace deepshard::testing {
namespace {

class CommandResuming : public SavingRun {
 protected:
  /// In place, and without a trace in the time of writing.
  static void overwrite(const std::string& file, int64_t offset, const std::string& bytes) {
    const auto written = std::filesystem::last_write_time(file);
    std::fstream(file, std::ios::in | std::ios::out | std::ios::binary).seekp(offset) << bytes;
    std::filesystem::last_write_time(file, written);
  }
};

TEST_F(CommandResuming, FlagsAreRestoredUnlessTheyAreGivenAgain) {
  scratch.write("config.json", "{}");
  const Words flags{"--lr",           "1e-3",
                    "--bf16",         "True",
                    "--weight-decay", "0.1",
                    "--micro-batch",  "2",
                    "--seed",         "3",
                    "--seq-len",      "8",
                    "--set",          "gradient_clipping=0.01",
                    "--lr-scheduler", "constant"};
  const auto expected = train(1, command("whole", 5, flags));
  train(1, command("run", 2, flags));
  EXPECT_EQ(train(1, command("run", 5, {"--resume"})), expected);
  EXPECT_TRUE(state_of("run") == state_of("whole"));

  EXPECT_EQ(train(1, command("run", 6, {"--resume", "--lr", "0.002"})).back()["lr"], 0.002);
  EXPECT_EQ(
      train(1, {"train", "--output", scratch / "run", "--resume", "--steps", "7"}).back()["lr"],
      0.002);
  scratch.write("config.json", R"({"optimizer": {"type": "AdamW", "params": {"lr": 0.003}}})");
  EXPECT_EQ(train(1, command("run", 8, {"--resume"})).back()["lr"], 0.003);
}

TEST_F(CommandResuming, ACheckpointWithoutFlagsGivesTheValuesThatTheyLedTo) {
  // Such checkpoints are older than the Trainer's recipe, which a written `lr` would also avoid.
  scratch.write(
      "config.json",
      R"({"deepshard": {"decay_biases_and_norms": true, "scheduler": {"name": "constant"}}})");
  const Words flags{"--lr",    "1e-3", "--bf16", "--weight-decay", "0.1",
                    "--betas", "0.8",  "0.9",    "--micro-batch",  "2"};
  const auto expected = train(1, command("whole", 4, flags));
  train(1, command("run", 2, flags));
  const std::filesystem::path save = checkpoints::find(scratch / "run");
  checkpoints::Manifest manifest = checkpoints::Manifest::read(save);
  manifest.metadata.clear();
  std::ofstream(save / checkpoints::kManifestName) << manifest.text();
  EXPECT_EQ(train(1, command("run", 4, {"--resume"})), expected);
}

TEST_F(CommandResuming, NoRunDestroysAnothersMetrics) {
  train(1, command("first", 4, {"--save-every", "2"}));
  const std::string first = read_file(scratch / "metrics");
  EXPECT_EQ(train(1, command("first", 3, {"--resume-from", scratch / "first/0001-step-2"})).size(),
            3);
  EXPECT_EQ(read_file(scratch / "metrics.1"), first);
  EXPECT_EQ(train(1, command("second", 5, {"--seed", "1"})).size(), 5);
  const std::string second = read_file(scratch / "metrics");
  EXPECT_EQ(train(1, command("first", 4, {"--resume"})).size(), 1);
  EXPECT_EQ(read_json_lines(scratch / "metrics.2").size(), 3);
  EXPECT_EQ(read_file(scratch / "metrics.3"), second);
}

TEST_F(CommandResuming, AFewChangedBytesInALargeFileAreNoticed) {
  data = scratch.write("large", std::string(size_t{60} << 20, 'a'));
  train(2, command("run", 1));
  overwrite(data, 30'100'000, std::string(1000, 'b'));
  EXPECT_TRUE(refuses("other data", command("run", 2, {"--resume"})));
  EXPECT_EQ(train(1, command("run", 2, {"--resume", "--ignore-changes"})).size(), 2);
}

TEST_F(CommandResuming, DataThatChangesDuringARunEndsItUnsaved) {
  for (const std::string name : {"a.txt", "a.jsonl"}) {
    data = scratch.write(
        name, (name == "a.txt" ? "" : R"({"text": ")") + std::string(1000, 'a') + R"("})");
    RunningProgram job("deepshard", command(name + "-run", kEndless), ranks(2));
    ASSERT_TRUE(job.await_output("\nstep "));
    const std::vector<int> processes = job.ranks();
    overwrite(data, 500, "b");
    kill(processes.front(), SIGUSR1);
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(contains(outcome.error, name + " has changed during the run"));
    EXPECT_TRUE(checkpoints::list(scratch / (name + "-run")).empty());
  }
}

TEST_F(CommandResuming, DataThatIsOnlyTouchedHasNotChanged) {
  data = scratch.write("a.txt", read_file(data));
  RunningProgram job("deepshard", command("run", kEndless));
  ASSERT_TRUE(job.await_output("\nstep "));
  std::filesystem::last_write_time(data, std::filesystem::file_time_type::clock::now());
  kill(job.id(), SIGUSR1);
  EXPECT_EQ(job.wait().status, 3);
}

TEST_F(CommandResuming, APluginNeedsTheSameOptions) {
  const Words resume{"train", "--output", scratch / "run", "--resume", "--steps=2"};
  train(1, {"train", "--model", std::string(DEEPSHARD_PROGRAM_DIR) + "/../lib/libspirals.so",
            "--config", source_file("examples/plugin/ds_config.json"), "--metrics",
            scratch / "metrics", "--output", scratch / "run", "--steps=1", "--model-option",
            "width=8"});
  Words changed = resume;
  changed.insert(changed.end(), {"--model-option", "width=08"});
  EXPECT_TRUE(refuses(R"(--model-option {"width":"8"}, not {"width":"08"})", changed));
  EXPECT_EQ(train(1, resume).size(), 2);
}

TEST_F(CommandResuming, AnEmptiedCheckpointNamesTheLastGoodOne) {
  train(1, command("run", 2, {"--save-every", "1"}));
  std::filesystem::remove_all(scratch / "run/0002-step-2");
  std::filesystem::create_directory(scratch / "run/0002-step-2");
  for (const Words& words :
       {command("run", 3, {"--resume"}), Words{"export", scratch / "run", scratch / "out"}})
    EXPECT_TRUE(refuses("The last good checkpoint is " + scratch / "run/0001-step-1", words));
}

TEST_F(CommandResuming, OtherRanksKeepTheGlobalBatch) {
  if (!has_mpi()) GTEST_SKIP();
  scratch.write("config.json", "{}");
  const auto batch = [&] {
    const auto settings = checkpoints::Manifest::read(checkpoints::find(scratch / "run")).settings;
    return fmt::format("{}", fmt::join(settings, "\n")) + "\n";
  };
  train(2, command("run", 1, {"--micro-batch=2", "--accumulation=1"}));
  for (int64_t steps = 1; const auto& [count, micro] : {std::pair{1, 2}, {1, 2}, {4, 1}}) {
    train(count, command("run", ++steps, {"--resume"}));
    EXPECT_TRUE(contains(batch(), "train_batch_size = 4\n"));
    EXPECT_TRUE(contains(batch(), fmt::format("train_micro_batch_size_per_gpu = {}\n", micro)));
  }
  train(1, command("run", 5, {"--resume", "--micro-batch=3"}));
  EXPECT_TRUE(contains(batch(), "train_batch_size = 3\n"));
}

TEST_F(CommandResuming, TensorParallelismOnTheSameRanksKeepsTheGlobalBatch) {
  if (!has_mpi()) GTEST_SKIP();
  scratch.write("config.json", "{}");
  train(2, command("run", 1, {"--micro-batch=4"}));
  const Outcome outcome = run_program(
      "deepshard", command("run", 2, {"--resume", "--set=tensor_parallel.autotp_size=2"}), 2);
  EXPECT_TRUE(contains(outcome.out, "batch: 8 = micro-batch 4 x accumulation 2"));
}

TEST_F(CommandResuming, WhatIsRestoredGivesWayToWhatIsGiven) {
  scratch.write("config.json", R"({"train_batch_size": 8})");
  train(1, command("run", 1,
                   {"--accumulation=1", "--set",
                    R"(optimizer={"type": "AdamW", "params": {"lr": 0.01}})"}));
  EXPECT_EQ(train(1, command("run", 2, {"--resume", "--micro-batch=2", "--lr=0.002"})).back()["lr"],
            0.002);
  const Words bare{"train", "--output", scratch / "run", "--resume-if-present", "--steps=3"};
  EXPECT_EQ(train(1, bare).back()["lr"], 0.002);

  EXPECT_TRUE(
      refuses("is a table", {"train", "--output", scratch / "run", "--resume", "--ignore-changes",
                             "--data", scratch.write("a.csv", read_file(data))}));
  std::filesystem::remove(scratch / "config.json");
  EXPECT_TRUE(refuses("which is gone; give --config again", bare));
}

}  // namespace
}  // namespace deepshard::testing
