#pragma once

#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/config/options.h>

// These functions add the flags that several subcommands share.
namespace deepshard::launcher {

inline constexpr const char* kModelHelp =
    "A name on the Hugging Face Hub, a folder from there, or a preset (gpt2, gpt2-nano, "
    "llama-nano, ...)";
inline constexpr const char* kTokenizerHelp =
    "A tokenizer.json or its folder, to use instead of the model's";

/// Returns a validator that refuses an empty value, which an unset shell variable leaves.
CLI::Validator not_empty();
CLI::Validator above_zero();
CLI::Validator below_one();

void add_device_option(CLI::App& command, std::string& to);
void add_progress_option(CLI::App& command, ProgressStyle& to);
/// Adds the flags for the files and the tokenizer, and returns their group.
CLI::App& add_data_options(CLI::App& command, data::DataArguments& to);
/// Adds the flags that only `deepshard prepare` reads.
void add_record_options(CLI::App& group, data::DataArguments& to);
void add_lora_options(CLI::App& command, LoraArguments& to);

/// Adds the subcommand `train`. With --ranks, it starts `argv` again under mpirun.
void add_train(CommandLine& cli, TrainArguments& to, char** argv);

}  // namespace deepshard::launcher
