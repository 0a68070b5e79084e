#include <c10/util/Exception.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/config/options.h>
#include <deepshard/launcher/ranks.h>

#include <cstdio>

namespace deepshard::launcher {
namespace {

constexpr const char* kModelHelp =
    "A preset (gpt2, gpt2-nano, llama-nano, ...) or a Hugging Face folder";
constexpr const char* kTokenizerHelp = "A tokenizer.json, to use instead of the model's";

void add_device_option(CLI::App& command, std::string& to) {
  command.add_option("--device", to, "By default, auto: a GPU for each rank if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
}

void add_data_options(CLI::App& command, data::DataArguments& to) {
  CLI::App& group = *command.add_option_group("Data");
  group.add_option("--data", to.file, "Text, JSON Lines, or tokens in a .bin or .npy file");
  group.add_option("--data-format", to.format, "By default, from the file's extension")
      ->check(CLI::IsMember({"auto", "text", "jsonl", "bin", "npy"}));
  group.add_option("--text-field", to.text_field, "The JSON Lines field to read; by default, text");
  group
      .add_option("--token-type", to.token_type,
                  "The type of a .bin file's tokens; by default, the smallest for the vocabulary")
      ->check(CLI::IsMember({"uint16", "uint32", "int64"}));
  CLI::Option* tokenizer = group.add_option("--tokenizer", to.tokenizer, kTokenizerHelp);
  group.add_flag("--byte-tokens", to.byte_tokens, "Ignore the model's tokenizer files")
      ->excludes(tokenizer);
  group.add_flag("--drop-unknown-bytes", to.drop_unknown_bytes,
                 "Leave out the bytes for which the tokenizer has no token");
}

void add_checkpoint_options(CLI::App& command, CheckpointArguments& to) {
  CLI::App& group = *command.add_option_group("Checkpoints");
  const CLI::Validator named([](const std::string& text) { return text.empty() ? "is empty" : ""; },
                             "");
  CLI::Option* output = group
                            .add_option("--output,--output_dir", to.output,
                                        "The run's folder; the last step is always saved")
                            ->check(named);
  whole_number(group.add_option("--save-every,--save_steps", to.every,
                                "Also save a checkpoint every N steps"))
      ->needs(output);
  CLI::Option* minutes = group
                             .add_option("--save-minutes", to.minutes,
                                         "Also save a checkpoint every N minutes, and keep the "
                                         "last two of those; by default, 10; 0 is never")
                             ->check(real_number(1e6));
  group
      .add_flag("--no-save", to.never, "Without --output, make no folder for a long or stopped run")
      ->excludes(output)
      ->excludes(minutes);
  whole_number(group.add_option("--keep-last,--save_total_limit", to.keep_last,
                                "Keep only the run's last N checkpoints"))
      ->needs(output);
  CLI::Option* resume =
      group.add_flag("--resume", to.resume, "Resume from the newest checkpoint in --output")
          ->needs(output);
  CLI::Option* if_present =
      group
          .add_flag("--resume-if-present", to.resume_if_present,
                    "Like --resume, but start afresh if there is no checkpoint")
          ->needs(output)
          ->excludes(resume);
  group
      .add_option("--resume-from", to.resume_from,
                  "Resume from this checkpoint, or from the newest in this run's folder")
      ->check(named)
      ->excludes(resume);
  group
      .add_flag("--overwrite", to.overwrite,
                "Remove another run's checkpoints from --output, once this run has one")
      ->needs(output)
      ->excludes(resume)
      ->excludes(if_present);
  group.add_flag("--ignore-changes", to.ignore_changes,
                 "Resume although the data, their order or a plug-in's options differ");
}

void add_train(CommandLine& cli, TrainArguments& to, char** argv) {
  CLI::App& command =
      cli.add("train", "Train a model, on several ranks with --ranks or under mpirun", [&to, argv] {
        return should_start_ranks(to.ranks) ? start_ranks(to.ranks, argv, !to.saves.never)
                                            : train(to);
      });
  to.is_given = [&command](const std::string& flag) { return command.count(flag) > 0; };
  // These flags are required unless the run resumes, because a checkpoint records them.
  command.final_callback([&to] {
    if (to.saves.resume || to.saves.resume_from || to.saves.resume_if_present) return;
    for (const char* flag : {"--config", "--model", "--steps"}) {
      if (!to.is_given(flag)) throw CLI::RequiredError(flag);
    }
  });
  const CLI::Validator fraction(
      [](const std::string& text) {
        return std::strtod(text.c_str(), nullptr) < 1 ? "" : "must be below 1";
      },
      "in [0, 1)");
  command.add_option("--config,--deepspeed_config", to.config,
                     "A ds_config.json; - is standard input");
  command.add_option("--model", to.model, std::string(kModelHelp) + ", or a plug-in (.so)");
  command.add_flag("--from-scratch", to.from_scratch,
                   "Start from random weights, whatever the model's folder has");
  command.add_option("--model-option", to.model_options, "KEY=VALUE for a plug-in")
      ->allow_extra_args(false);
  add_data_options(command, to.data);
  add_run_options(command, to);
  whole_number(
      command.add_option("--ranks", to.ranks, "Start N ranks on this host, through mpirun"), 1,
      4096);
  whole_number(command.add_option("--seq-len", to.seq_len,
                                  "Tokens per sample; by default, the model's limit"));
  whole_number(
      command.add_option("--seed", to.seed,
                         "The seed for initial weights, dropout and shuffling; by default, 0"),
      0, UINT32_MAX);
  whole_number(
      command.add_option("--verify", to.verify, "Compare the first N steps with plain training"),
      0);
  add_device_option(command, to.device);
  command.add_flag("--ignore-estimate", to.ignore_estimate,
                   "Train even if the memory estimate says that it cannot fit");
  command.add_flag("--no-shuffle", to.no_shuffle, "Take samples in the file's order");
  command
      .add_option("--eval-fraction", to.eval_fraction,
                  "The fraction of the samples, taken from the end, to hold out and evaluate")
      ->check(real_number(1))
      ->check(fraction);
  command.add_option("--metrics", to.metrics, "Write a JSON line per step to this file");
  command
      .add_option_function<std::string>(
          "--progress",
          [&to](const std::string& style) {
            to.progress = style == "bar" ? ProgressStyle::bar : ProgressStyle::lines;
          },
          "By default, a bar on a terminal and lines elsewhere")
      ->check(CLI::IsMember({"bar", "lines"}));
  add_checkpoint_options(command, to.saves);
}

void add_estimate(CommandLine& cli, EstimateArguments& to) {
  CLI::App& command = cli.add("estimate", "Predict the memory and the traffic of a run",
                              [&to] { return run_read_only([&to] { return estimate(to); }); });
  command.add_option("--config,--deepspeed_config", to.config, "A ds_config.json")->required();
  CLI::App* model = command.add_option_group("The model")->require_option(1);
  model->add_option("--model", to.model, kModelHelp);
  model
      ->add_option("--parameters", to.parameters,
                   "The number of parameters of a GPT of the usual proportions, such as 7e9")
      ->check(real_number(1e15));
  whole_number(
      command.add_option("--world-size", to.world_size, "The number of ranks; by default, 1"));
  whole_number(command.add_option("--hosts", to.hosts, "The number of machines; by default, 1"));
  whole_number(command.add_option("--seq-len", to.seq_len,
                                  "Tokens per sample; by default, the model's limit"));
  command.add_flag("--accelerator", to.accelerator,
                   "The ranks have accelerators, rather than computing on the CPU");
  command.add_option("--memory", to.memory,
                     "The memory of each host, or with --accelerator of each GPU, such as 80GB; by "
                     "default, this machine's");
  command.add_flag("--json", to.json, "Print JSON");
  add_run_options(command, to);
}

void add_export(CommandLine& cli, ExportArguments& to) {
  CLI::App& command = cli.add("export", "Write a checkpoint's model as a Hugging Face folder",
                              [&to] { return export_checkpoint(to); });
  command.add_option("save", to.checkpoint, "A checkpoint, or a run's folder to use its newest")
      ->required();
  command.add_option("output,--output", to.output, "A folder that is absent or empty")->required();
  command
      .add_option("--dtype", to.dtype,
                  "The parameters' type; by default, the most precise in the checkpoint")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
}

void add_inspect(CommandLine& cli, InspectArguments& to) {
  CLI::App& command =
      cli.add("inspect", "List a checkpoint, or a run's checkpoints, and verify every byte",
              [&to] { return run_read_only([&to] { return inspect(to); }); });
  command.add_option("save", to.path, "A checkpoint, or a run's folder")->required();
  command.add_flag("--tensors", to.tensors, "List the tensors too");
  command.add_flag("--json", to.json, "Print JSON");
}

void add_tokenize(CommandLine& cli, TokenizeArguments& to) {
  CLI::App& command =
      cli.add("tokenize", "Write the tokens of text or JSON Lines to a file, for train",
              [&to] { return tokenize(to); });
  command.add_option("--model", to.model, kModelHelp)->required();
  add_data_options(command, to.data);
  command.add_option("--output", to.output, "A new .npy or .bin file")->required();
}

void add_generate(CommandLine& cli, GenerateArguments& to) {
  CLI::App& command = cli.add("generate", "Continue a text", [&to] { return generate(to); });
  command
      .add_option("model,--model", to.model,
                  "A Hugging Face folder, a checkpoint, or a run's folder")
      ->required();
  command.add_option("--prompt", to.prompt, "The text to continue");
  whole_number(command.add_option("--max-new-tokens", to.tokens, "By default, 64"));
  command
      .add_option("--temperature", to.temperature,
                  "By default, 1; 0 always takes the likeliest token")
      ->check(real_number(1e3));
  whole_number(command.add_option("--top-k", to.top_k, "Sample from the N likeliest tokens"));
  command
      .add_option("--top-p", to.top_p,
                  "Sample from the likeliest tokens whose probabilities add up to this")
      ->check(real_number(1));
  whole_number(command.add_option("--seed", to.seed, "By default, 0"), 0, UINT32_MAX);
  CLI::Option* tokenizer = command.add_option("--tokenizer", to.tokenizer, kTokenizerHelp);
  command.add_flag("--byte-tokens", to.byte_tokens, "Treat each byte as a token")
      ->excludes(tokenizer);
  add_device_option(command, to.device);
}

int dispatch(int argc, char** argv) {
  CommandLine cli("deepshard", describe_version);
  TokenizeArguments tokenization;
  GenerateArguments generation;
  TrainArguments training;
  EstimateArguments estimation;
  ExportArguments exportation;
  InspectArguments inspection;
  add_train(cli, training, argv);
  add_generate(cli, generation);
  add_tokenize(cli, tokenization);
  add_export(cli, exportation);
  add_inspect(cli, inspection);
  add_estimate(cli, estimation);
  cli.add("devices", "List the devices that this build can train on here", list_devices);
  return cli.run(argc, argv, print_on_first_rank);
}

}  // namespace
int run_command(int argc, char** argv) {
  try {
    return dispatch(argc, argv);
  } catch (const c10::Error& fault) {
    std::fprintf(stderr, "deepshard: error: %s\n", fault.what_without_backtrace());
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "deepshard: error: %s\n", fault.what());
  }
  return kFailed;
}

}  // namespace deepshard::launcher
