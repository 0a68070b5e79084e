#pragma once

#include <deepshard/launcher/config/commands.h>

#include <CLI/CLI.hpp>
#include <functional>

namespace deepshard::launcher {

inline constexpr int64_t kLargestCount = 1'000'000'000;

/// Makes an option take a decimal whole number in a range.
CLI::Option* whole_number(CLI::Option* option, int64_t lowest = 1, int64_t highest = kLargestCount);

/// From 0 to `highest`.
CLI::Validator real_number(double highest);

/// --set, --steps, and the flags that fill "auto".
void add_run_options(CLI::App& command, RunArguments& to);

/// A program's subcommands, starting with those that need no LibTorch.
class Program {
 public:
  /// `details` are further lines for --version.
  explicit Program(const std::string& name, std::string (*details)() = nullptr);

  CLI::App& add(const std::string& name, const std::string& purpose, std::function<int()> action);

  /// `print` shows help and usage errors: the text for stdout, and that for stderr.
  int run(int argc, char** argv,
          const std::function<void(const std::string&, const std::string&)>& print);

 private:
  CLI::App app_;
  std::map<const CLI::App*, std::function<int()>> actions_;
  ValidateArguments validation_;
  RunArguments explanation_;
  int64_t world_size_ = 1;
};

/// Runs a command that only reads. What it throws is a wrong call.
int reading_command(const std::function<int()>& command);

}  // namespace deepshard::launcher
