#pragma once

#include <deepshard/launcher/progress.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Each command returns the process's exit status.
namespace deepshard::launcher {

inline constexpr int kFailed = 1;
inline constexpr int kWrongCall = 2;

struct TrainArguments {
  std::string config;
  std::vector<std::string> overrides;
  std::string model;
  std::string data;
  int64_t steps = 0;
  std::optional<int64_t> seq_len;
  int64_t verify = 0;
  int64_t seed = 0;
  bool no_shuffle = false;
  bool byte_tokens = false;
  double eval_fraction = 0;
  std::optional<std::string> metrics;
  ProgressStyle progress = ProgressStyle::automatic;
};

int train(const TrainArguments& arguments);

/// Prints once, however many ranks were launched.
void print_on_first_rank(const std::string& out, const std::string& error);

struct ValidateArguments {
  std::string config;
  std::vector<std::string> overrides;
  std::optional<int64_t> world_size;
  bool json = false;
  bool strict = false;
};

int validate(const ValidateArguments& arguments);

}  // namespace deepshard::launcher
