#include <deepshard/launcher/commands.h>
#include <deepshard/tests/launcher/recorded.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>
#include <deepshard/tests/support/shared_scratch.h>

namespace deepshard::testing {
namespace {

/// In this process, so that the command's own loop also runs on the simulated device.
TEST(RanksCommandOnDevice, FollowsTheRecordedRunsThroughAResume) {
  if (test_device().is_cpu() || world().size() == 3) GTEST_SKIP();
  for (const char* name : {"z2_adamw_warmup_linear_accum", "z3_offload_adamw_cosine"}) {
    SCOPED_TRACE(name);
    const RecordedRun run{name};
    const SharedScratch scratch;
    launcher::TrainArguments arguments;
    arguments.config = run.file("ds_config.json");
    arguments.model = source_file("tests/reference/model");
    arguments.data.files = {source_file("tests/reference/text.txt")};
    arguments.seq_len = 32;
    arguments.no_shuffle = true;
    arguments.metrics = scratch / "metrics";
    arguments.saves.output = scratch / "run";
    arguments.saves.every = 7;
    arguments.progress = launcher::ProgressStyle::silent;
    for (const int steps : {10, 30}) {
      arguments.flags.steps = steps;
      arguments.saves.resume = steps > 10;
      arguments.verify = steps > 10 ? 0 : 1;
      ASSERT_EQ(launcher::train(arguments), 0);
    }
    const std::vector<Json> metrics = read_json_lines(scratch / "metrics");
    run.expect_in(metrics);
    EXPECT_GT(metrics.back().value("gpu_peak_bytes", int64_t{0}), 0);
  }
}

TEST(CommandDevice, AGpuThatIsNotThereIsRefusedWithTheWayOut) {
  const Outcome devices = run_program("deepshard", {"devices"});
  EXPECT_TRUE(devices.out.starts_with("cpu\n"));
  if (devices.out != "cpu\n") GTEST_SKIP();
  const Outcome outcome = run_program(
      "deepshard",
      {"train", "--device=cuda", "--config", RecordedRun{"z2_sgd_clip"}.file("ds_config.json"),
       "--model=gpt2-nano", "--data", source_file("README.md"), "--steps=1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(contains(outcome.error, "or use the CPU"));
}

TEST(CommandGpuCheck, AStageThatFailsOrHangsDoesNotStopTheRest) {
  const Scratch scratch;
  // These stand in for the built programs, and for a Python with PyTorch.
  for (const auto& [name, script] :
       {std::pair{"deepshard", "echo cuda:0"},
        {"python", "exec sleep 60"},
        {"ctest", R"(echo "ran $*"; case "$*" in *nccl_on_2*) exit 1;; esac)"}}) {
    std::filesystem::permissions(
        scratch.write(std::string("build/bin/") + name, std::string("#!/bin/sh\n") + script),
        std::filesystem::perms::owner_all);
  }
  const Outcome outcome =
      run_program("/usr/bin/env",
                  {"DEEPSHARD_BUILD_DIR=" + scratch / "", "DEEPSHARD_STAGE_SECONDS=3",
                   "PYTHON=python", source_file("scripts/gpu_check.sh"), "nccl", "bench", "test"});
  EXPECT_EQ(outcome.status, 1);
  for (const char* line : {"  nccl failed", "  bench ran out of time", "  test passed"})
    EXPECT_TRUE(contains(outcome.error, line));
}

}  // namespace
}  // namespace deepshard::testing
