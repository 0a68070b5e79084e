#include <deepshard/common/api.h>
#include <deepshard/common/error.h>
#include <deepshard/config_schemas/keys.h>
#include <deepshard/launcher/config/options.h>
#include <fmt/ranges.h>

#include <cmath>
#include <sstream>

namespace deepshard::launcher {
namespace {

void add_overrides(CLI::App& command, std::vector<std::string>& overrides) {
  command
      .add_option_function<std::string>(
          "--set", [&overrides](const std::string& text) { overrides.push_back(text); },
          "Override a config key; may be repeated")
      ->type_name("KEY=JSON")
      ->trigger_on_parse();
}

void add_verbose(CLI::App& command, bool& verbose) {
  command.add_flag("--verbose", verbose, "Also print the notes that call for no action");
}

}  // namespace

CLI::Validator real_number(double highest) {
  return {[highest](const std::string& text) -> std::string {
            // CLI11 would drop the comma of 0,001.
            char* end = nullptr;
            const double value = std::strtod(text.c_str(), &end);
            if (text.empty() || *end != '\0') return "must be a number such as 0.001 or 1e-3";
            return value >= 0 && value <= highest ? ""
                                                  : fmt::format("must be from 0 to {}", highest);
          },
          ""};
}

CLI::Option* whole_number(CLI::Option* option, int64_t lowest, int64_t highest) {
  // CLI11 would read a leading zero as octal.
  const auto as_decimal = [](const std::string& text) {
    if (text.find(',') != std::string::npos)
      throw CLI::ValidationError("must be a whole number, without commas");
    if (text.find('.') != std::string::npos) throw CLI::ValidationError("must be a whole number");
    return text.empty() ? text
                        : text.substr(std::min(text.find_first_not_of('0'), text.size() - 1));
  };
  return option->transform(as_decimal)->check(CLI::Range(lowest, highest).description(""));
}

CLI::Option* switch_option(CLI::App& command, const std::string& names, bool& to,
                           const std::string& help) {
  return command.add_option(names, to, help)
      ->expected(0, 1)
      ->default_str("true")
      ->type_name("[BOOL]");
}

void add_run_options(CLI::App& command, RunArguments& to) {
  add_overrides(command, to.overrides);
  add_verbose(command, to.verbose);
  whole_number(
      command.add_option("--steps,--max_steps", to.flags.steps, "The number of optimizer steps"));
  const auto flag = [&]<class Value>(const std::string& names, const std::string& key,
                                     const Value& /*type*/) {
    const auto take = [&to, key, name = names.substr(0, names.find(','))](const Value& value) {
      to.flags.given[key] = {name, fmt::format("{}", value)};
    };
    return command.add_option_function<Value>(names, take, key)
        ->group(R"(Values for keys that are "auto" or absent)");
  };
  whole_number(flag("--micro-batch,--per_device_train_batch_size", "train_micro_batch_size_per_gpu",
                    int64_t{}));
  whole_number(flag("--accumulation,--gradient_accumulation_steps", "gradient_accumulation_steps",
                    int64_t{}));
  flag("--lr,--learning_rate", "optimizer.params.lr", 0.0)->check(real_number(1e30));
  flag("--weight-decay,--weight_decay", "optimizer.params.weight_decay", 0.0)
      ->check(real_number(1e30));
  flag("--betas", "optimizer.params.betas", std::vector<double>())
      ->expected(2)
      ->check(real_number(1));
  flag("--eps,--adam_epsilon", "optimizer.params.eps", 0.0)->check(real_number(1e30));
  flag("--max-grad-norm,--max_grad_norm", "gradient_clipping", 0.0)->check(real_number(1e30));
  const auto& schedules = config::find_key(config::kTrainerSchedule, {})->choices;
  CLI::Option* steps =
      whole_number(flag("--warmup-steps,--warmup_steps", config::kWarmupSteps, int64_t{}), 0);
  command
      .add_option_function<std::string>(
          "--lr-scheduler,--lr_scheduler_type",
          [&to](const std::string& type) {
            to.flags.given[config::kTrainerSchedule] = {"--lr-scheduler", '"' + type + '"'};
          },
          "The Trainer's schedule, for a config without a scheduler")
      ->check(CLI::IsMember(std::vector<std::string>(schedules.begin(), schedules.end())))
      ->group(steps->get_group());
  switch_option(command, "--gradient-checkpointing,--gradient_checkpointing",
                to.flags.gradient_checkpointing, "Turn activation checkpointing on")
      ->group(steps->get_group());
  command
      .add_option("--warmup-ratio,--warmup_ratio", to.flags.warmup_ratio,
                  "The warm-up, as a fraction of --steps")
      ->check(real_number(1))
      ->excludes(steps)
      ->group(steps->get_group());
  // As in Hugging Face's Trainer, a value may follow the flag.
  for (const std::string type : {"bf16", "fp16"})
    flag("--" + type, type + ".enabled", false)
        ->expected(0, 1)
        ->default_str("true")
        ->type_name("[BOOL]");
}

int run_read_only(const std::function<int()>& command) {
  try {
    return command();
  } catch (const Error& fault) {
    fmt::print(stderr, "deepshard: error: {}\n", fault.what());
    return kUsageError;
  }
}

CommandLine::CommandLine(const std::string& name, std::string (*details)())
    : app_("Distributed training on LibTorch, configured by DeepSpeed's ds_config.json", name) {
  app_.set_version_flag("--version", std::function<std::string()>([details] {
                          return "deepshard " DEEPSHARD_VERSION +
                                 (details != nullptr ? details() : "");
                        }));
  app_.require_subcommand(1);

  CLI::App& checking =
      add("validate", "Check ds_config.json files", [this] { return validate(validation_); });
  checking.add_option("config", validation_.files, "The files; - is standard input")->required();
  whole_number(checking.add_option("--world-size", validation_.world_size,
                                   "Check the batch sizes for this many ranks"));
  checking.add_flag("--json", validation_.json,
                    "Print the findings and the resolved config as JSON");
  checking.add_flag("--strict", validation_.strict, "Turn warnings into errors");
  checking.add_option("--color", validation_.colour, "By default, on a terminal")
      ->check(CLI::IsMember({"auto", "always", "never"}));
  add_overrides(checking, validation_.overrides);
  add_verbose(checking, validation_.verbose);

  CLI::App& explaining =
      add("explain", "Show every value that training would use, and the learning rate schedule",
          [this] { return run_read_only([this] { return explain(explanation_, world_size_); }); });
  explaining.add_option("config,--config", explanation_.config, "The file")->required();
  whole_number(
      explaining.add_option("--world-size", world_size_, "The number of ranks; by default, 1"));
  add_run_options(explaining, explanation_);

  const auto printing = [](std::string (*text)()) {
    return [text] {
      fmt::print("{}", text());
      return 0;
    };
  };
  add("schema", "Print the config's JSON Schema", printing(config::json_schema));
  add("keys", "Print the reference of config keys, as Markdown", printing(config::reference_page));
}

CLI::App& CommandLine::add(const std::string& name, const std::string& purpose,
                           std::function<int()> action) {
  CLI::App* command = app_.add_subcommand(name, purpose);
  actions_[command] = std::move(action);
  return *command;
}

int CommandLine::run(int argc, char** argv,
                     const std::function<void(const std::string&, const std::string&)>& print) {
  try {
    app_.parse(argc, argv);
  } catch (const CLI::ParseError& fault) {
    std::ostringstream out;
    std::ostringstream error;
    const int status = app_.exit(fault, out, error);
    print(out.str(), error.str());
    return status == 0 ? 0 : kUsageError;
  }
  return actions_.at(app_.get_subcommands().front())();
}

}  // namespace deepshard::launcher
