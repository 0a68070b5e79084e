// A run that is watched, interrupted or left alone for long.
#include <deepshard/checkpoints/folder.h>
#include <deepshard/tests/launcher/saving_run.h>
#include <deepshard/tests/support/terminal.h>

#include <csignal>

namespace deepshard::testing {
namespace {

class CommandStopping : public SavingRun {
 protected:
  std::vector<std::filesystem::path> made_folders() const {
    return {std::filesystem::directory_iterator(place / ""), {}};
  }

  Outcome run_in_place(const Words& words) const {
    return RunningProgram("deepshard", words, 1, {place / ""}).wait();
  }

  const Scratch place;
};

TEST_F(CommandStopping, UnderMpirunATerminalShowsLiveProgressAndHowToStop) {
  if (!has_mpi()) GTEST_SKIP();
  Terminal terminal;
  RunningProgram job("deepshard", command("run", kEndless), 2, {.terminal = terminal.name()});
  ASSERT_TRUE(terminal.await(R"(\] 1/1000000  loss[^]*\] \d\d+/1000000  loss)"))
      << terminal.shown();
  std::smatch advice;
  ASSERT_TRUE(std::regex_search(terminal.shown(), advice, std::regex(R"(kill -USR1 (\d+))")));
  ASSERT_EQ(std::stoi(advice[1]), job.ranks().front());
  kill(job.ranks().front(), SIGUSR1);
  EXPECT_TRUE(terminal.await("stopped on request"));
  EXPECT_EQ(job.wait().status, 3);
}

TEST_F(CommandStopping, WithRanksCtrlCSavesEvenWithoutAnOutput) {
  Terminal terminal;
  RunningProgram job("deepshard", unsaved(kEndless, {"--ranks", std::to_string(ranks(2))}), 1,
                     {place / "", terminal.name()});
  ASSERT_TRUE(terminal.await(R"(\] \d+/1000000  loss)")) << terminal.shown();
  EXPECT_TRUE(contains(terminal.shown(), fmt::format("ranks: {} ", ranks(2))));
  terminal.press_ctrl_c();
  EXPECT_TRUE(terminal.await("--resume continues the run")) << terminal.shown();
  EXPECT_EQ(job.wait().status, 3);

  ASSERT_EQ(made_folders().size(), 1);
  const int64_t steps =
      checkpoints::Manifest::read(checkpoints::find(made_folders().front())).counters.step + 2;
  const auto rows = train(2, {"train", "--output", made_folders().front(), "--resume", "--steps",
                              std::to_string(steps)});
  EXPECT_EQ(rows, train(2, command("whole", steps)));
}

TEST_F(CommandStopping, ClosingTheTerminalSavesACheckpoint) {
  for (const int count : {1, 2}) {
    Terminal terminal;
    const std::string output = fmt::format("run-{}", count);
    RunningProgram job("deepshard",
                       command(output, kEndless, {"--ranks", std::to_string(ranks(count))}), 1,
                       {place / "", terminal.name()});
    ASSERT_TRUE(terminal.await(R"(\] \d+/1000000  loss)")) << terminal.shown();
    terminal.close();
    job.wait();
    EXPECT_EQ(checkpoints::list(scratch / output).size(), 1) << count;
  }
}

TEST_F(CommandStopping, ALongRunSavesByTimeAndKeepsTheLastTwoOfThose) {
  EXPECT_TRUE(contains(run_in_place(unsaved(3)).out, "every 10 minutes"));
  EXPECT_TRUE(made_folders().empty());
  const auto steps_in = [](const std::filesystem::path& folder) {
    std::vector<int64_t> steps;
    for (const auto& save : checkpoints::list(folder))
      steps.push_back(checkpoints::Manifest::read(save).counters.step);
    return steps;
  };
  ASSERT_EQ(run_in_place(unsaved(6, {"--save-minutes", "1e-9"})).status, 0);
  ASSERT_EQ(made_folders().size(), 1);
  EXPECT_EQ(steps_in(made_folders().front()), (std::vector<int64_t>{4, 5, 6}));
  train(2, command("all", 9, {"--save-minutes", "1e-9", "--save-every", "4"}));
  EXPECT_EQ(steps_in(scratch / "all"), (std::vector<int64_t>{4, 6, 7, 8, 9}));
  train(1, command("few", 9, {"--save-minutes", "1e-9", "--save-every", "4", "--keep-last", "2"}));
  EXPECT_EQ(steps_in(scratch / "few"), (std::vector<int64_t>{8, 9}));
}

TEST_F(CommandStopping, TheNoSaveFlagMakesNoFolder) {
  RunningProgram job("deepshard", unsaved(kEndless, {"--no-save"}), 1, {place / ""});
  ASSERT_TRUE(job.await_output("\nstep "));
  kill(job.id(), SIGTERM);
  EXPECT_EQ(job.wait().status, -SIGTERM);
  EXPECT_TRUE(made_folders().empty());
}

TEST_F(CommandStopping, AStoppedRankFinalizesMpiSoThatSlurmReportsItsStatus) {
  if (!has_mpi()) GTEST_SKIP();
  const std::string programs = DEEPSHARD_PROGRAM_DIR;
  Words words = command("run", kEndless);
  words.insert(words.begin(), {"LD_PRELOAD=" + programs + "/../lib/libfinalize_probe.so",
                               programs + "/deepshard"});
  RunningProgram job("/usr/bin/env", words, 2);
  ASSERT_TRUE(job.await_output("\nstep "));
  kill(job.ranks().front(), SIGUSR1);
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 3);
  EXPECT_TRUE(contains(outcome.out, "MPI_Finalize was called"));
}

TEST_F(CommandStopping, ARunKeepsItsFolderAndItsMetricsToItself) {
  RunningProgram job("deepshard", command("run", kEndless));
  ASSERT_TRUE(job.await_output("\nstep "));
  kill(job.id(), SIGSTOP);  // as if it were in a long step
  std::filesystem::remove_all(scratch / "run");
  RunningProgram same_folder("deepshard", command("run", 1));
  EXPECT_TRUE(refuses("another run is writing its metrics", command("other", 1)));
  EXPECT_TRUE(contains(same_folder.wait().error, "another run is using"));
  kill(job.id(), SIGCONT);
  kill(job.id(), SIGUSR1);
  EXPECT_EQ(job.wait().status, 3);
  EXPECT_EQ(checkpoints::list(scratch / "run").size(), 1);
}

}  // namespace
}  // namespace deepshard::testing
