#include <c10/util/Exception.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/config/options.h>
#include <deepshard/launcher/ranks.h>

#include <cstdio>

namespace deepshard::launcher {
namespace {

constexpr const char* kModelHelp =
    "A preset (gpt2, gpt2-nano, llama-nano, ...) or a Hugging Face folder";
constexpr const char* kTokenizerHelp = "A tokenizer.json, in the place of the model's own";

void add_device_option(CLI::App& command, std::string& to) {
  command.add_option("--device", to, "By default, auto: a GPU for each rank if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
}

void add_data_options(CLI::App& command, data::DataArguments& to) {
  CLI::App& group = *command.add_option_group("Data");
  group.add_option("--data", to.file, "Text, JSON Lines, or tokens in a .bin or .npy file");
  group.add_option("--data-format", to.format, "By default, as the file's name ends")
      ->check(CLI::IsMember({"auto", "text", "jsonl", "bin", "npy"}));
  group.add_option("--text-field", to.text_field, "Of JSON Lines; by default, text");
  group
      .add_option("--token-type", to.token_type,
                  "Of a .bin file; by default, the smallest for the vocabulary")
      ->check(CLI::IsMember({"uint16", "uint32", "int64"}));
  CLI::Option* tokenizer = group.add_option("--tokenizer", to.tokenizer, kTokenizerHelp);
  group.add_flag("--byte-tokens", to.byte_tokens, "Ignore the model's tokenizer files")
      ->excludes(tokenizer);
  group.add_flag("--drop-unknown-bytes", to.drop_unknown_bytes,
                 "Leave out the bytes for which the tokenizer has no token");
}

void add_save_options(CLI::App& command, SaveArguments& to) {
  CLI::App& group = *command.add_option_group("Saves");
  const CLI::Validator named([](const std::string& text) { return text.empty() ? "is empty" : ""; },
                             "");
  CLI::Option* output = group
                            .add_option("--output,--output_dir", to.output,
                                        "The run's folder; the last step is always saved")
                            ->check(named);
  whole_number(group.add_option("--save-every,--save_steps", to.every,
                                "Also save after every so many updates"))
      ->needs(output);
  CLI::Option* minutes = group
                             .add_option("--save-minutes", to.minutes,
                                         "Also save after so many minutes, and keep the last two "
                                         "of those; by default, 10; 0 is never")
                             ->check(real_number(1e6));
  group
      .add_flag("--no-save", to.never, "Without --output, make no folder for a long or stopped run")
      ->excludes(output)
      ->excludes(minutes);
  whole_number(group.add_option("--keep-last,--save_total_limit", to.keep_last,
                                "Remove all but so many of the run's saves"))
      ->needs(output);
  CLI::Option* resume =
      group.add_flag("--resume", to.resume, "Go on from the newest save in --output")
          ->needs(output);
  CLI::Option* if_present = group
                                .add_flag("--resume-if-present", to.resume_if_present,
                                          "The same, but start afresh if there is none")
                                ->needs(output)
                                ->excludes(resume);
  group.add_option("--resume-from", to.resume_from, "Go on from this save, or this run's newest")
      ->check(named)
      ->excludes(resume);
  group
      .add_flag("--overwrite", to.overwrite,
                "Remove another run's saves from --output, once this run has one")
      ->needs(output)
      ->excludes(resume)
      ->excludes(if_present);
  group.add_flag("--ignore-changes", to.ignore_changes,
                 "Resume although the data, their order or a plug-in's options differ");
}

void add_train(Program& program, TrainArguments& to, char** argv) {
  CLI::App& command = program.add(
      "train", "Train a model, on several ranks with --ranks or under mpirun", [&to, argv] {
        return should_start_ranks(to.ranks) ? start_ranks(to.ranks, argv, !to.saves.never)
                                            : train(to);
      });
  to.is_given = [&command](const std::string& flag) { return command.count(flag) > 0; };
  // A save has them.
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
      command.add_option("--ranks", to.ranks, "Start so many ranks on this host, through mpirun"),
      1, 4096);
  whole_number(command.add_option("--seq-len", to.seq_len,
                                  "Tokens per sample; by default, the model's limit"));
  whole_number(
      command.add_option("--seed", to.seed, "For weights, dropout and shuffling; by default, 0"), 0,
      UINT32_MAX);
  whole_number(command.add_option("--verify", to.verify,
                                  "Compare this many updates, the first, with plain training"),
               0);
  add_device_option(command, to.device);
  command.add_flag("--ignore-estimate", to.ignore_estimate,
                   "Train even if the memory estimate says that it cannot fit");
  command.add_flag("--no-shuffle", to.no_shuffle, "Take samples in the file's order");
  command
      .add_option("--eval-fraction", to.eval_fraction,
                  "Share of the samples, at the end, to hold out and evaluate")
      ->check(real_number(1))
      ->check(fraction);
  command.add_option("--metrics", to.metrics, "Write a JSON line per update to this file");
  command
      .add_option_function<std::string>(
          "--progress",
          [&to](const std::string& style) {
            to.progress = style == "bar" ? ProgressStyle::bar : ProgressStyle::lines;
          },
          "By default, a bar on a terminal and lines elsewhere")
      ->check(CLI::IsMember({"bar", "lines"}));
  add_save_options(command, to.saves);
}

void add_estimate(Program& program, EstimateArguments& to) {
  CLI::App& command = program.add("estimate", "Predict the memory and the traffic of a run", [&to] {
    return reading_command([&to] { return estimate(to); });
  });
  command.add_option("--config,--deepspeed_config", to.config, "A ds_config.json")->required();
  CLI::App* model = command.add_option_group("The model")->require_option(1);
  model->add_option("--model", to.model, kModelHelp);
  model
      ->add_option("--parameters", to.parameters,
                   "The number of weights of a GPT of the usual proportions, such as 7e9")
      ->check(real_number(1e15));
  whole_number(
      command.add_option("--world-size", to.world_size, "The number of ranks; by default, 1"));
  whole_number(command.add_option("--hosts", to.hosts, "The number of machines; by default, 1"));
  whole_number(command.add_option("--seq-len", to.seq_len,
                                  "Tokens per sample; by default, the model's limit"));
  command.add_flag("--accelerator", to.accelerator,
                   "The ranks have accelerators, rather than computing on the CPU");
  command.add_option(
      "--memory", to.memory,
      "Of each host, or with --accelerator of each GPU, such as 80GB; by default, this machine's");
  command.add_flag("--json", to.json, "Print JSON");
  add_run_options(command, to);
}

void add_export(Program& program, ExportArguments& to) {
  CLI::App& command = program.add("export", "Write a save's weights as a Hugging Face folder",
                                  [&to] { return export_save(to); });
  command.add_option("save", to.save, "A save, or a run's folder for its newest")->required();
  command.add_option("output,--output", to.output, "A folder that is absent or empty")->required();
  command
      .add_option("--dtype", to.dtype,
                  "The weights' type; by default, the most precise that the save has")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
}

void add_inspect(Program& program, InspectArguments& to) {
  CLI::App& command = program.add("inspect", "List a save, or a run's saves, and check every byte",
                                  [&to] { return reading_command([&to] { return inspect(to); }); });
  command.add_option("save", to.path, "A save, or a run's folder")->required();
  command.add_flag("--tensors", to.tensors, "List the tensors too");
  command.add_flag("--json", to.json, "Print JSON");
}

void add_tokenize(Program& program, TokenizeArguments& to) {
  CLI::App& command =
      program.add("tokenize", "Write the tokens of text or JSON Lines to a file, for train",
                  [&to] { return tokenize(to); });
  command.add_option("--model", to.model, kModelHelp)->required();
  add_data_options(command, to.data);
  command.add_option("--output", to.output, "A new .npy or .bin file")->required();
}

void add_generate(Program& program, GenerateArguments& to) {
  CLI::App& command = program.add("generate", "Continue a text", [&to] { return generate(to); });
  command.add_option("model,--model", to.model, "A Hugging Face folder, a save, or a run's folder")
      ->required();
  command.add_option("--prompt", to.prompt, "The text to continue");
  whole_number(command.add_option("--max-new-tokens", to.tokens, "By default, 64"));
  command
      .add_option("--temperature", to.temperature,
                  "By default, 1; 0 always takes the likeliest token")
      ->check(real_number(1e3));
  whole_number(
      command.add_option("--top-k", to.top_k, "Draw among so many of the likeliest tokens"));
  command
      .add_option("--top-p", to.top_p, "Draw among the likeliest tokens that make up this share")
      ->check(real_number(1));
  whole_number(command.add_option("--seed", to.seed, "By default, 0"), 0, UINT32_MAX);
  CLI::Option* tokenizer = command.add_option("--tokenizer", to.tokenizer, kTokenizerHelp);
  command.add_flag("--byte-tokens", to.byte_tokens, "Take tokens for bytes")->excludes(tokenizer);
  add_device_option(command, to.device);
}

int dispatch(int argc, char** argv) {
  Program program("deepshard", describe_version);
  TokenizeArguments tokenization;
  GenerateArguments generation;
  TrainArguments training;
  EstimateArguments estimation;
  ExportArguments exportation;
  InspectArguments inspection;
  add_train(program, training, argv);
  add_generate(program, generation);
  add_tokenize(program, tokenization);
  add_export(program, exportation);
  add_inspect(program, inspection);
  add_estimate(program, estimation);
  program.add("devices", "List the devices that this build can train on here", list_devices);
  return program.run(argc, argv, print_on_first_rank);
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
