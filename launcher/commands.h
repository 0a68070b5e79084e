#pragma once

#include <deepshard/common/api.h>
#include <deepshard/data/arguments.h>
#include <deepshard/launcher/config/commands.h>
#include <deepshard/launcher/progress.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// Each command returns the process's exit status.
namespace deepshard::launcher {

/// The exit status of a run that stopped on request, after saving a checkpoint.
inline constexpr int kStopped = 3;

struct CheckpointArguments {
  std::optional<std::string> output;
  int64_t every = 0;
  double minutes = 10;  ///< 0 is never
  int64_t keep_last = 0;
  bool never = false;
  bool resume = false;
  bool resume_if_present = false;
  std::optional<std::string> resume_from;
  bool overwrite = false;
  bool ignore_changes = false;
};

struct LoraArguments {
  std::optional<int64_t> rank;
  std::optional<double> alpha;
  std::optional<double> dropout;
  std::vector<std::string> targets;
  std::string adapter;
};

struct EvaluationArguments {
  std::vector<std::string> files;
  double fraction = 0;
  int64_t every = 0;     ///< in steps
  std::string strategy;  ///< the Trainer's "no", "steps" or "epoch"; empty if it is not given
  bool load_best = false;

  bool has_data() const { return !files.empty() || fraction > 0; }
};

struct TrainArguments : RunArguments {
  std::string model;
  std::vector<std::string> model_options;
  bool from_scratch = false;
  LoraArguments lora;
  data::DataArguments data;
  std::string device = "auto";

  std::optional<double> epochs;
  bool packing = false;  ///< asked for; examples are also packed without it
  bool no_packing = false;
  bool drop_long_examples = false;
  std::optional<int64_t> seq_len;
  int64_t verify = 0;
  int64_t seed = 0;
  bool no_shuffle = false;
  EvaluationArguments eval;
  std::optional<std::string> metrics;
  CheckpointArguments saves;
  bool ignore_estimate = false;
  ProgressStyle progress = ProgressStyle::automatic;
  int64_t ranks = 0;  ///< how many ranks the command starts itself
  /// Returns whether the named flag is on the command line.
  std::function<bool(const std::string&)> is_given = [](const std::string&) { return true; };
};

int train(TrainArguments arguments);

/// Prints `out` to stdout and `error` to stderr only once, however many ranks were launched.
void print_on_first_rank(const std::string& out, const std::string& error);

int list_devices();
std::string describe_version();

struct PrepareArguments {
  std::string model;
  data::DataArguments data;
  std::string output;
  ProgressStyle progress = ProgressStyle::automatic;
};

int prepare(const PrepareArguments& arguments);

struct TokenizeArguments {
  std::string model;
  data::DataArguments data;
  std::string output;
};

int tokenize(const TokenizeArguments& arguments);

struct GenerateArguments {
  std::string model;
  std::string base;
  std::string prompt;
  bool chat = false;
  std::optional<std::string> system;
  std::string tokenizer;
  bool byte_tokens = false;
  std::string device = "auto";
  std::optional<int64_t> tokens;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  int64_t seed = 0;
};

int generate(const GenerateArguments& arguments);

struct EstimateArguments : RunArguments {
  std::string model;
  std::optional<double> parameters;
  LoraArguments lora;
  std::optional<int64_t> seq_len;
  int64_t world_size = 1;
  std::optional<int64_t> hosts;
  bool accelerator = false;
  std::optional<std::string> gpu;
  std::string network = "ib-ndr";
  bool suggest = false;
  std::optional<std::string> memory;
  bool json = false;
};

int estimate(EstimateArguments arguments);

struct ExportArguments {
  std::string checkpoint;
  std::string output;
  std::string dtype;
  std::string base;
  bool adapter = false;
  bool best = false;
};

int export_checkpoint(const ExportArguments& arguments);

struct InspectArguments {
  std::string path;
  bool tensors = false;
  bool json = false;
};

int inspect(const InspectArguments& arguments);

/// Runs the `deepshard` command. It is part of the library, so that the command and a plug-in use
/// the same copy of the engine.
DEEPSHARD_API int run_command(int argc, char** argv);

}  // namespace deepshard::launcher
