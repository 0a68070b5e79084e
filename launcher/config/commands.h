#pragma once

#include <deepshard/config_schemas/trainer.h>

#include <optional>
#include <string>
#include <vector>

// The commands that need neither LibTorch nor MPI. Each returns the process's exit status.
namespace deepshard::launcher {

inline constexpr int kFailed = 1;
inline constexpr int kUsageError = 2;

struct ValidateArguments {
  std::vector<std::string> files;
  std::vector<std::string> overrides;
  std::optional<int64_t> world_size;
  bool json = false;
  bool strict = false;
  bool verbose = false;
  std::string colour = "auto";
};

int validate(const ValidateArguments& arguments);

/// The arguments that determine a run's config. `train`, `explain` and `estimate` share them.
struct RunArguments {
  std::string config;
  std::vector<std::string> overrides;
  config::TrainerFlags flags;
  bool verbose = false;
};

/// The inputs of `resolve` for a run.
struct PreparedConfig {
  ConfigSource source;
  ResolveOptions options;
  bool follows_recipe = false;  ///< the Trainer's
};

/// Applies the overrides and the flags. Throws Error if they contradict the config.
PreparedConfig prepare_config(ConfigSource source, const RunArguments& arguments,
                              int64_t world_size);

/// Prints the findings that matter, or all if `verbose`. Returns whether the config is valid.
bool print_findings(const Resolution& resolution, const std::string& file, bool verbose,
                    const std::string& colour = "auto");

int explain(const RunArguments& arguments, int64_t world_size);

}  // namespace deepshard::launcher
