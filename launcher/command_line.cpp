#include <c10/util/Exception.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/config/options.h>
#include <deepshard/launcher/flags.h>

#include <cstdio>

namespace deepshard::launcher {
namespace {

constexpr const char* kBaseHelp =
    "The model that a checkpoint of LoRA was trained from, if it has moved";

void add_estimate(CommandLine& cli, EstimateArguments& to) {
  CLI::App& command = cli.add("estimate", "Predict the memory, the traffic and the speed of a run",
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
  whole_number(command.add_option(
      "--hosts", to.hosts,
      "The number of machines; by default 1, or with --gpu one for every 8 ranks"));
  whole_number(command.add_option("--seq-len", to.seq_len,
                                  "Tokens per sample; by default, the model's limit, up to 1024"));
  add_lora_options(command, to.lora);
  command.add_flag("--accelerator", to.accelerator,
                   "The ranks have accelerators, rather than computing on the CPU");
  CLI::Option* gpu = command.add_option(
      "--gpu", to.gpu, "Predict the step time on this GPU, such as h100; implies --accelerator");
  command
      .add_option(
          "--network", to.network,
          "The network between the hosts, such as ethernet-100, or each host's gigabits per "
          "second; by default, ib-ndr")
      ->needs(gpu);
  command.add_flag("--suggest", to.suggest, "Print the fastest config that fits")->needs(gpu);
  command.add_option("--memory", to.memory,
                     "The memory of each host, or with --accelerator of each GPU, such as 80GB; by "
                     "default, that of --gpu or of this machine");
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
  CLI::Option* adapter = command.add_flag(
      "--adapter", to.adapter, "Write LoRA's adapter in PEFT's format, instead of merging it");
  command.add_option("--base", to.base, kBaseHelp)->excludes(adapter);
  command.add_flag("--best", to.best, "Take the run's checkpoint with the lowest held-out loss");
}

void add_inspect(CommandLine& cli, InspectArguments& to) {
  CLI::App& command =
      cli.add("inspect", "List a checkpoint, or a run's checkpoints, and verify every byte",
              [&to] { return run_read_only([&to] { return inspect(to); }); });
  command.add_option("save", to.path, "A checkpoint, or a run's folder")->required();
  command.add_flag("--tensors", to.tensors, "List the tensors too");
  command.add_flag("--json", to.json, "Print JSON");
}

void add_prepare(CommandLine& cli, PrepareArguments& to) {
  CLI::App& command = cli.add(
      "prepare", "Turn data into a model's tokens and labels, or without --data, fetch the model",
      [&to] { return prepare(to); });
  command.add_option("--model", to.model, kModelHelp)->required();
  add_record_options(add_data_options(command, to.data), to.data);
  command
      .add_option("--output", to.output,
                  "A folder that is absent or empty; by default, one in the cache")
      ->check(not_empty());
  add_progress_option(command, to.progress);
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
  CLI::App& command =
      cli.add("generate", "Continue a text, or chat", [&to] { return generate(to); });
  command
      .add_option("model,--model", to.model,
                  "A Hugging Face model, a checkpoint, or a run's folder")
      ->required();
  command.add_option("--prompt", to.prompt,
                     "The text to continue, or with --chat the message to answer");
  CLI::Option* chat = command.add_flag(
      "--chat", to.chat,
      "Apply the chat template; without --prompt, answer each line of standard input");
  command.add_option("--system", to.system, "The chat's system message")->needs(chat);
  command.add_option("--base", to.base, kBaseHelp);
  whole_number(
      command.add_option("--max-new-tokens", to.tokens, "By default, 64, or 512 with --chat"));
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
  PrepareArguments preparation;
  TokenizeArguments tokenization;
  GenerateArguments generation;
  TrainArguments training;
  EstimateArguments estimation;
  ExportArguments exportation;
  InspectArguments inspection;
  add_train(cli, training, argv);
  add_generate(cli, generation);
  add_prepare(cli, preparation);
  add_tokenize(cli, tokenization);
  add_export(cli, exportation);
  add_inspect(cli, inspection);
  add_estimate(cli, estimation);
  for (const auto& [name, help] :
       {std::pair{"run", "Run a Python script, in which `import deepspeed` finds this engine"},
        {"import", "Convert a checkpoint of DeepSpeed's"}}) {
    cli.add(name, help,
            [command = name]() -> int {
              fail(
                  "{} needs the Python package, which has a deepshard command of its own; install "
                  "it with `pip install .` in deepshard's source folder",
                  command);
            })
        .prefix_command()
        ->set_help_flag();
  }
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
