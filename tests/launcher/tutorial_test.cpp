// Runs the tutorials. In a `console` block, "$ " starts a command, and the lines after it are what
// it prints, where "..." stands for any lines.
#include <deepshard/device/accelerator.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/program.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <regex>
#include <span>
#include <sstream>

namespace deepshard::testing {
namespace {
namespace tutorial {

using Lines = std::vector<std::string>;

struct Command {
  std::string text;
  Lines output{};
};

std::string squeezed(const std::string& text) {
  static const std::regex spaces(R"(\s+)");
  return std::regex_replace(" " + text + " ", spaces, " ");
}

Lines lines_of(const std::string& text) {
  Lines lines;
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) {
    if (!line.empty()) lines.push_back(line);
  }
  return lines;
}

Lines blocks_of(const std::string& page, const std::string& language) {
  const std::string fence = "```" + language + "\n";
  Lines blocks;
  for (size_t at = page.find(fence); at != std::string::npos; at = page.find(fence, at)) {
    at += fence.size();
    blocks.push_back(page.substr(at, page.find("```", at) - at));
  }
  return blocks;
}

std::vector<Command> commands_of(const std::string& page) {
  std::vector<Command> commands;
  for (const std::string& block : blocks_of(page, "console")) {
    for (const std::string& line : lines_of(block)) {
      if (line.starts_with("$ ")) {
        commands.push_back({line.substr(2)});
      } else if (commands.back().text.ends_with('\\')) {
        commands.back().text += "\n" + line;
      } else {
        commands.back().output.push_back(line);
      }
    }
  }
  return commands;
}

/// Times, memory and threads depend on the machine, so of the numbers only losses are compared.
bool is_alike(const std::string& shown, const std::string& printed) {
  static const std::regex number(R"([-+]?\d[\d.,:]*(e[-+]?\d+)?( [KMG]iB)?)");
  static const std::regex loss(R"(loss (\d+\.\d+))");
  if (std::regex_replace(squeezed(shown), number, "N") !=
      std::regex_replace(squeezed(printed), number, "N"))
    return false;
  std::smatch ours;
  std::smatch theirs;
  return !std::regex_search(shown, ours, loss) ||
         (std::regex_search(printed, theirs, loss) &&
          std::abs(std::stod(ours[1]) - std::stod(theirs[1])) <= 0.05 * std::stod(ours[1]) + 1e-3);
}

bool matches(std::span<const std::string> shown, std::span<const std::string> printed,
             bool exactly) {
  if (shown.empty()) return printed.empty();
  if (shown.front() == "...")
    return matches(shown.subspan(1), printed, exactly) ||
           (!printed.empty() && matches(shown, printed.subspan(1), exactly));
  return !printed.empty() &&
         (exactly ? shown.front() == printed.front() : is_alike(shown.front(), printed.front())) &&
         matches(shown.subspan(1), printed.subspan(1), exactly);
}

void follow(const std::string& name) {
  if (!has_mpi() || device::built_in_accelerator() != nullptr)
    GTEST_SKIP() << "the pages show a CPU build with MPI";
  const std::string page = read_file(source_file("docs/tutorials/" + name));
  std::string sources;
  for (const auto& file :
       std::filesystem::recursive_directory_iterator(source_file("examples/tutorial")))
    if (file.is_regular_file()) sources += read_file(file.path());
  for (const char* language : {"cpp", "json"}) {
    for (const std::string& block : blocks_of(page, language))
      EXPECT_NE(squeezed(sources).find(squeezed(block)), std::string::npos)
          << "not in examples/tutorial:\n"
          << block;
  }

  const Scratch scratch;
  for (const char* entry : {"examples", "tests", "run"})
    std::filesystem::create_symlink(source_file(entry), scratch / entry);
  const std::vector<Command> commands = commands_of(page);
  EXPECT_FALSE(commands.empty());
  for (const auto& [text, shown] : commands) {
    const std::string script =
        fmt::format("PATH='{}':$PATH\nexec 2>&1\n{}", DEEPSHARD_PROGRAM_DIR, text);
    const Outcome outcome = RunningProgram("/bin/bash", {"-c", script}, 1, {scratch / ""}).wait();
    ASSERT_EQ(outcome.status, 0) << text << "\n" << outcome.out;
    const bool is_arithmetic = text.starts_with("deepshard estimate");
    EXPECT_TRUE(matches(shown, lines_of(outcome.out), is_arithmetic)) << text << "\nprints:\n"
                                                                      << outcome.out;
  }
}

}  // namespace tutorial

TEST(CommandTutorial, AFirstRunPrintsWhatItShows) { tutorial::follow("first-run.md"); }
TEST(CommandTutorial, ConvertingALoopPrintsWhatItShows) {
  tutorial::follow("convert-a-libtorch-loop.md");
}
// It downloads a model, so only `./run test-pretrained` runs it.
TEST(DownloadTutorial, FineTuningPrintsWhatItShows) {
  tutorial::follow("fine-tune-a-chat-model.md");
}
TEST(CommandTutorial, FittingAModelPrintsWhatItShows) {
  tutorial::follow("fit-a-model-into-memory.md");
}

}  // namespace
}  // namespace deepshard::testing
