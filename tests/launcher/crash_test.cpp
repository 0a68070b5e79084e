#include <deepshard/checkpoints/folder.h>
#include <deepshard/tests/launcher/saving_run.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

namespace deepshard::testing {
namespace {

class CommandCrash : public SavingRun {
 protected:
  static std::set<std::filesystem::path> shared_memory_files() {
    return {std::filesystem::directory_iterator("/dev/shm"), {}};
  }

  /// Sends a rank a signal once training is under way, and expects the job to leave nothing behind.
  static Outcome interrupt(const Words& words, int count, size_t rank, int signal,
                           std::chrono::microseconds delay = {}, const char* cue = "\nstep ") {
    const auto files = shared_memory_files();
    RunningProgram job("deepshard", words, ranks(count));
    if (!job.await_output(cue)) return job.wait();
    const std::vector<int> processes = job.ranks();
    std::this_thread::sleep_for(delay);
    if (!processes.empty()) kill(processes[rank % processes.size()], signal);
    Outcome outcome = job.wait();
    for (const int process : processes) EXPECT_TRUE(ends(process)) << process;
    EXPECT_TRUE(std::ranges::includes(files, shared_memory_files()));
    return outcome;
  }

  static bool ends(int process) {
    for (int attempt = 0; attempt < 500; ++attempt) {
      std::string status;
      std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
      if (status.empty() || contains(status, ") Z ")) return true;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return false;
  }

  int64_t saved_step(const std::string& output) const {
    const Outcome listing = run_program("deepshard", {"inspect", scratch / output, "--json"});
    EXPECT_EQ(listing.status, 0) << listing.out << listing.error;
    return Json::parse(listing.out)["saves"].back()["step"];
  }
};

// Each job resumes the one before, so a fault in any resume changes the end.
TEST_F(CommandCrash, KillsAtRandomMomentsLoseNothing) {
  const char* asked = std::getenv("DEEPSHARD_KILLS");
  const int kills = asked != nullptr ? std::stoi(asked) : 8;
  constexpr int kKillsPerRun = 8;
  std::mt19937 random(6);
  for (int done = 0; done < kills; done += kKillsPerRun) {
    const std::string run = std::to_string(done);
    const Words layout{
        "--set", fmt::format("zero_optimization.stage={}", 3 - done / kKillsPerRun % 4), "--set",
        done / kKillsPerRun % 3 == 1 ? "deepshard.transport=mpi" : "deepshard.transport=auto"};
    Words saving = layout;
    saving.insert(saving.end(), {"--resume-if-present", "--save-every", "1", "--keep-last", "1"});
    for (int i = 0; i < kKillsPerRun; ++i) {
      const size_t rank = random() % 2;
      const std::chrono::microseconds delay(random() % 100'000);
      // Every fourth may come during the job's first checkpoint.
      const Outcome outcome = interrupt(command(run, kEndless, saving), 2, rank, SIGKILL, delay,
                                        i % 4 == 0 ? "\nstep " : "\nsaved ");
      ASSERT_EQ(outcome.status, has_mpi() ? 128 + SIGKILL : -SIGKILL) << outcome.error;
      if (const size_t at = outcome.out.rfind("-step-"); at != std::string::npos) {
        const int64_t announced = std::stoll(outcome.out.substr(at + 6));
        EXPECT_GE(checkpoints::Manifest::read(checkpoints::find(scratch / run)).counters.step,
                  announced);
      }
    }
    const int64_t steps = saved_step(run) + 2;
    train(2, command(run, steps, saving));
    train(2, command("whole" + run, steps, layout));
    EXPECT_TRUE(state_of(run) == state_of("whole" + run)) << "after " << steps << " steps";
  }
}

TEST_F(CommandCrash, ASignalAtOneRankMakesAllSave) {
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) {
    const Outcome outcome =
        interrupt(command("run", kEndless, {"--resume-if-present"}), 2, signal, signal);
    EXPECT_EQ(outcome.status, 3) << outcome.error;
    EXPECT_TRUE(
        contains(outcome.out, fmt::format("stopped on request after step {};", saved_step("run"))));
  }
  const int64_t steps = saved_step("run") + 1;
  train(2, command("run", steps, {"--resume"}));
  train(2, command("whole", steps));
  EXPECT_TRUE(state_of("run") == state_of("whole"));
}

TEST_F(CommandCrash, AFrozenOrKilledRankIsNamed) {
  if (!has_mpi()) GTEST_SKIP();
  for (const char* transport : {"deepshard.transport=shared_memory", "deepshard.transport=mpi"}) {
    const Words words =
        command("run", kEndless, {"--set", transport, "--set", "deepshard.timeout_seconds=4"});
    const Outcome frozen = interrupt(words, 4, 2, SIGSTOP);
    EXPECT_GT(frozen.status, 0);
    EXPECT_TRUE(contains(frozen.error,
                         "error: rank 2 did not take part within 4 s; a signal has stopped it"));
    EXPECT_EQ(frozen.error.find("deepshard: error"), frozen.error.rfind("deepshard: error"))
        << frozen.error;
    EXPECT_TRUE(contains(interrupt(words, 2, 1, SIGKILL).error, "rank 1 "));
  }
}

}  // namespace
}  // namespace deepshard::testing
