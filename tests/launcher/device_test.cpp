#include <deepshard/launcher/commands.h>
#include <deepshard/tests/launcher/recorded.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>
#include <deepshard/tests/support/shared_scratch.h>

namespace deepshard::testing {
namespace {

/// In this process, so that the command's own loop also meets the simulated device.
TEST(RanksCommandOnDevice, FollowsTheRecordedRunsThroughAResume) {
  if (test_device().is_cpu() || world().size() == 3) GTEST_SKIP();
  for (const char* name : {"z2_adamw_warmup_linear_accum", "z3_offload_adamw_cosine"}) {
    SCOPED_TRACE(name);
    const RecordedRun run{name};
    const SharedScratch scratch;
    launcher::TrainArguments arguments;
    arguments.config = run.file("ds_config.json");
    arguments.model = source_file("tests/reference/model");
    arguments.data.file = source_file("tests/reference/text.txt");
    arguments.seq_len = 32;
    arguments.no_shuffle = true;
    arguments.metrics = scratch / "metrics";
    arguments.saves.output = scratch / "run";
    arguments.saves.every = 7;
    arguments.progress = launcher::ProgressStyle::silent;
    std::vector<Json> metrics;
    for (const int steps : {10, 30}) {
      arguments.flags.steps = steps;
      arguments.saves.resume = steps > 10;
      arguments.verify = steps > 10 ? 0 : 1;
      ASSERT_EQ(launcher::train(arguments), 0);
      for (const Json& row : read_json_lines(scratch / "metrics")) metrics.push_back(row);
    }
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

}  // namespace
}  // namespace deepshard::testing
