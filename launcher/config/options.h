#pragma once

#include <deepshard/launcher/config/commands.h>

#include <CLI/CLI.hpp>
#include <functional>

namespace deepshard::launcher {

inline constexpr int64_t kLargestCount = 1'000'000'000;

/// Makes an option take a decimal whole number in a range.
CLI::Option* whole_number(CLI::Option* option, int64_t lowest = 1, int64_t highest = kLargestCount);

/// Returns a validator that accepts a real number from 0 to `highest`.
CLI::Validator real_number(double highest);

/// Adds a flag that may be followed by a value, as in the Trainer's `--flag True`.
CLI::Option* switch_option(CLI::App& command, const std::string& names, bool& to,
                           const std::string& help);

/// Adds --set, --steps, and the flags that supply values for "auto" keys.
void add_run_options(CLI::App& command, RunArguments& to);

/// Parses a command line and runs its subcommand. The constructor adds the subcommands that need no
/// LibTorch, and `add` registers others.
class CommandLine {
 public:
  /// `details` returns further lines for --version.
  explicit CommandLine(const std::string& name, std::string (*details)() = nullptr);

  CLI::App& add(const std::string& name, const std::string& purpose, std::function<int()> action);

  /// Runs the chosen subcommand, and returns its exit status. Help and usage errors go to `print`,
  /// which receives the text for stdout and the text for stderr.
  int run(int argc, char** argv,
          const std::function<void(const std::string&, const std::string&)>& print);

 private:
  CLI::App app_;
  std::map<const CLI::App*, std::function<int()>> actions_;
  ValidateArguments validation_;
  RunArguments explanation_;
  int64_t world_size_ = 1;
};

/// Runs a read-only command. If that throws Error, this prints the message and returns kUsageError.
int run_read_only(const std::function<int()>& command);

}  // namespace deepshard::launcher
