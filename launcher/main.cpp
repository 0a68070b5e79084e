#include <c10/util/Exception.h>
#include <deepshard/config_schemas/keys.h>
#include <deepshard/launcher/commands.h>
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <sstream>

namespace deepshard::launcher {
namespace {

constexpr int64_t kLargestCount = 1'000'000'000;

/// CLI11 would read a leading zero as octal.
std::string as_decimal(const std::string& text) {
  return text.empty() ? text : text.substr(std::min(text.find_first_not_of('0'), text.size() - 1));
}

void add_overrides(CLI::App& command, std::vector<std::string>& overrides) {
  command
      .add_option_function<std::string>(
          "--set", [&overrides](const std::string& text) { overrides.push_back(text); },
          "Override a config key; may be repeated")
      ->type_name("KEY=JSON")
      ->trigger_on_parse();
}

CLI::App* add_train(CLI::App& app, TrainArguments& to) {
  CLI::App* command =
      app.add_subcommand("train", "Train a language model; start it with mpirun for several ranks");
  const CLI::Range count(int64_t{1}, kLargestCount);
  const CLI::Validator fraction(
      [](const std::string& text) {
        const double value = std::strtod(text.c_str(), nullptr);
        return value >= 0 && value < 1 ? "" : "must be at least 0 and below 1";
      },
      "in [0, 1)");
  command->add_option("--config,--deepspeed_config", to.config, "A ds_config.json")->required();
  command
      ->add_option("--model", to.model, "A preset (gpt2, gpt2-nano, ...) or a Hugging Face folder")
      ->required();
  command->add_option("--data", to.data, "A file whose bytes are the tokens")->required();
  command->add_option("--steps", to.steps, "Number of updates")
      ->required()
      ->transform(as_decimal)
      ->check(count);
  command->add_option("--seq-len", to.seq_len, "Tokens per sample; by default, the model's limit")
      ->transform(as_decimal)
      ->check(count);
  command->add_option("--seed", to.seed, "For weights, dropout and shuffling; by default, 0")
      ->transform(as_decimal)
      ->check(CLI::Range(int64_t{0}, int64_t{UINT32_MAX}));
  command->add_option("--verify", to.verify, "Compare the first N updates with plain training")
      ->type_name("N")
      ->transform(as_decimal)
      ->check(CLI::Range(int64_t{0}, kLargestCount));
  command->add_flag("--no-shuffle", to.no_shuffle, "Take samples in the file's order");
  command->add_flag("--byte-tokens", to.byte_tokens, "Ignore the model's tokenizer files");
  command
      ->add_option("--eval-fraction", to.eval_fraction,
                   "Share of the samples, at the end, to hold out and evaluate")
      ->check(fraction);
  command->add_option("--metrics", to.metrics, "Write a JSON line per update to this file");
  command
      ->add_option_function<std::string>(
          "--progress",
          [&to](const std::string& style) {
            to.progress = style == "bar" ? ProgressStyle::bar : ProgressStyle::lines;
          },
          "By default, a bar on a terminal and lines elsewhere")
      ->check(CLI::IsMember({"bar", "lines"}));
  add_overrides(*command, to.overrides);
  return command;
}

CLI::App* add_validate(CLI::App& app, ValidateArguments& to) {
  CLI::App* command = app.add_subcommand("validate", "Check a ds_config.json");
  command->add_option("config", to.config, "The file")->required();
  command->add_option("--world-size", to.world_size, "Check the batch sizes for this many ranks")
      ->transform(as_decimal)
      ->check(CLI::Range(int64_t{1}, kLargestCount));
  command->add_flag("--json", to.json, "Print the findings and the resolved config as JSON");
  command->add_flag("--strict", to.strict, "Count warnings as errors");
  add_overrides(*command, to.overrides);
  return command;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Distributed training on LibTorch, configured by DeepSpeed's ds_config.json",
               "deepshard");
  app.set_version_flag("--version", "deepshard " DEEPSHARD_VERSION);
  app.require_subcommand(1);
  TrainArguments training;
  ValidateArguments validation;
  const CLI::App* train_command = add_train(app, training);
  const CLI::App* validate_command = add_validate(app, validation);
  app.add_subcommand("keys", "Print the reference of config keys, as Markdown");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& fault) {
    std::ostringstream out;
    std::ostringstream error;
    const int status = app.exit(fault, out, error);
    print_on_first_rank(out.str(), error.str());
    return status == 0 ? 0 : kWrongCall;
  }
  if (train_command->parsed()) return train(training);
  if (validate_command->parsed()) return validate(validation);
  fmt::print("{}", config::reference_page());
  return 0;
}

}  // namespace
}  // namespace deepshard::launcher

int main(int argc, char** argv) {
  try {
    return deepshard::launcher::dispatch(argc, argv);
  } catch (const c10::Error& fault) {
    std::fprintf(stderr, "deepshard: error: %s\n", fault.what_without_backtrace());
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "deepshard: error: %s\n", fault.what());
  }
  return deepshard::launcher::kFailed;
}
