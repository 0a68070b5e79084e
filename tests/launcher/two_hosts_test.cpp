// Real TCP between two network namespaces, with 2 ranks in each.
#include <deepshard/tests/launcher/recorded.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>

namespace deepshard::testing {
namespace {

class CommandTwoHosts : public ::testing::Test {
 protected:
  using Words = std::vector<std::string>;

  void SetUp() override {
    constexpr int kCannot = 77;
    if (!has_mpi() || run_program(script(), {"true"}).status == kCannot)
      GTEST_SKIP() << "this needs MPI, iproute2 and user namespaces";
  }

  static std::string script() { return source_file("tests/comm/two_hosts.sh"); }

  /// `words` come before the program.
  Outcome train(const Words& arguments, Words words = {DEEPSHARD_MPIEXEC}) const {
    words.insert(words.end(), {std::string(DEEPSHARD_PROGRAM_DIR) + "/deepshard", "train",
                               "--device=cpu", "--data", source_file("tests/reference/text.txt"),
                               "--seq-len=32", "--no-shuffle", "--metrics", scratch / "metrics"});
    words.insert(words.end(), arguments.begin(), arguments.end());
    return run_program(script(), words);
  }

  const Scratch scratch;
};

TEST_F(CommandTwoHosts, FollowTheRecordedRunsAtStagesTwoAndThree) {
  for (const char* name : {"z2_adamw_warmup_linear_accum", "z3_adamw_warmup_decay"}) {
    const RecordedRun run{name};
    const Outcome outcome = train({"--config", run.file("ds_config.json"), "--steps=30", "--model",
                                   source_file("tests/reference/model")});
    ASSERT_EQ(outcome.status, 0) << outcome.error;
    EXPECT_TRUE(contains(outcome.out, "ranks: 4 (hierarchical)"));
    run.expect_in(read_json_lines(scratch / "metrics"));
  }
}

/// ZeRO's formulas: among N parties, each sends (N - 1) / N of the parameters twice in a step, and
/// three times at stage 3. The hierarchical transport makes each host one party.
TEST_F(CommandTwoHosts, SendAtMostFivePercentMoreThanZerosFormulas) {
  constexpr double kBytes = 4 * 834'304;  // gpt2-nano in fp32
  constexpr int kSteps = 8;
  const std::string config = scratch.write("config.json", R"({
    "train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"},
    "zero_optimization": {"stage3_param_persistence_threshold": 1000, "stage3_max_reuse_distance": 0,
                          "stage3_prefetch_bucket_size": 0}})");
  for (const int stage : {2, 3}) {
    for (const bool flat : {false, true}) {
      const auto sent_in = [&](int steps) {
        const Outcome outcome =
            train({"--config", config, "--model=gpt2-nano", fmt::format("--steps={}", steps),
                   fmt::format("--set=zero_optimization.stage={}", stage),
                   fmt::format("--set=deepshard.transport={}", flat ? "mpi" : "auto")});
        EXPECT_EQ(outcome.status, 0) << outcome.error;
        const Json sent = Json::parse(outcome.out.substr(outcome.out.rfind('{')));
        return sent["between_hosts"].get<double>() +
               sent["within_hosts"].get<double>() * (flat ? 1 : 0);
      };
      // The difference leaves out the start.
      const double ratio =
          (sent_in(1 + kSteps) - sent_in(1)) / kSteps / (stage * kBytes * (flat ? 3 : 1));
      RecordProperty(fmt::format("stage_{}_{}", stage, flat ? "mpi" : "hierarchical"),
                     fmt::format("{:.4f}", ratio));
      EXPECT_LE(ratio, 1.05) << stage << flat;
      EXPECT_GE(ratio, 0.95) << stage << flat;
    }
  }
}

TEST_F(CommandTwoHosts, ACutConnectionEndsEveryRankWithAClearError) {
  // Each rank notes its own status, because Open MPI 5's mpirun gives 0 once it has lost a host.
  const std::string noting = R"("$@"; echo $? >"$0$OMPI_COMM_WORLD_RANK"
    for tenth in $(seq 300); do [ $(cat "$0"? | wc -l) = 4 ] || sleep 0.1; done; exit 1)";
  const Outcome outcome =
      train({"--config", RecordedRun{"z2_sgd_clip"}.file("ds_config.json"), "--steps=1000000",
             "--model=gpt2-nano", "--set=deepshard.timeout_seconds=4"},
            {"--cut-when", scratch / "metrics", DEEPSHARD_MPIEXEC, "sh", "-c", noting,
             scratch / "status"});
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_EQ(read_file(scratch / fmt::format("status{}", rank)), "1\n") << rank;
  EXPECT_TRUE(contains(outcome.error,
                       "did not take part within 4 s; the network no longer reaches its host"));
}

}  // namespace
}  // namespace deepshard::testing
