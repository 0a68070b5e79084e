#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/saved_flags.h>
#include <fmt/format.h>

#include <filesystem>
#include <ranges>

namespace deepshard::launcher {
namespace {

using nlohmann::json;

enum class FlagKind {
  setting,
  path,
  of_data,    ///< it sets how to read --data, and may not fit another kind of file
  of_output,  ///< it sets what the run writes
};

/// Visits the saved flags that hold one value. Flags that are not saved only control how one
/// invocation starts or prints.
template <class Arguments, class Visit>
void for_each_flag(Arguments& a, const Visit& visit) {
  using enum FlagKind;
  visit("--config", a.config, path);
  visit("--model", a.model, path);
  visit("--data", a.data.files, path);
  visit("--data-format", a.data.format, of_data);
  visit("--text-field", a.data.text_field, of_data);
  visit("--token-type", a.data.token_type, of_data);
  visit("--tokenizer", a.data.tokenizer, path);
  visit("--byte-tokens", a.data.byte_tokens, setting);
  visit("--drop-unknown-bytes", a.data.drop_unknown_bytes, setting);
  visit("--chat-template", a.data.chat_template, path);
  visit("--eos-token", a.data.eos_token, setting);
  visit("--skip-bad-records", a.data.skip_bad_records, setting);
  visit("--drop-long-examples", a.drop_long_examples, setting);
  visit("--packing", a.packing, setting);
  visit("--no-packing", a.no_packing, setting);
  visit("--epochs", a.epochs, setting);
  visit("--steps", a.flags.steps, setting);
  visit("--seq-len", a.seq_len, setting);
  visit("--seed", a.seed, setting);
  visit("--no-shuffle", a.no_shuffle, setting);
  visit("--eval-fraction", a.eval.fraction, setting);
  visit("--eval-data", a.eval.files, path);
  visit("--eval-every", a.eval.every, setting);
  visit("--eval_strategy", a.eval.strategy, setting);
  visit("--load-best", a.eval.load_best, of_output);
  visit("--gradient-checkpointing", a.flags.gradient_checkpointing, setting);
  visit("--warmup-ratio", a.flags.warmup_ratio, setting);
  visit("--metrics", a.metrics, of_output);
  visit("--save-every", a.saves.every, of_output);
  visit("--save-minutes", a.saves.minutes, of_output);
  visit("--keep-last", a.saves.keep_last, of_output);
}

template <class Value>
json flag_value(const Value& value) {
  return value;
}

template <class Value>
json flag_value(const std::optional<Value>& value) {
  return value ? json(*value) : json();
}

/// One file is saved as a string, and several as a list.
json flag_value(const std::vector<std::string>& files) {
  return files.empty() ? json() : files.size() == 1 ? json(files.front()) : json(files);
}

void set_flag(std::vector<std::string>& files, const json& value) {
  files.assign(value.begin(), value.end());
}

template <class Value>
void set_flag(Value& field, const json& value) {
  value.get_to(field);
}

template <class Value>
void set_flag(std::optional<Value>& field, const json& value) {
  field = value.get<Value>();
}

bool is_pattern(const std::string& name) { return name.find_first_of("*?[") != std::string::npos; }

/// Makes a path absolute, because the run may resume from another working directory. A preset's
/// name is not a path, and is left as it is.
std::string absolute_if_present(const std::string& name) {
  std::error_code absent;
  return std::filesystem::exists(name, absent) || is_pattern(name)
             ? std::filesystem::absolute(name).lexically_normal().string()
             : name;
}

void require_saved_path(const std::string& flag, const std::filesystem::path& path) {
  if (std::error_code absent;
      !path.is_absolute() || is_pattern(path) || std::filesystem::exists(path, absent))
    return;
  fail("the checkpoint's {} is {}, which is gone; give {} again{}", flag, path.string(), flag,
       flag == "--model" || flag == "--tokenizer"
           ? ". Unless the run uses LoRA, deepshard export makes such a folder from the checkpoint"
           : "");
}

std::string key_of(const std::string& assignment) {
  return assignment.substr(0, assignment.find('='));
}

bool divides_ranks(const std::string& key) {
  return key.starts_with("tensor_parallel") || key.starts_with("pipeline") ||
         key == "sequence_parallel_size" || key.starts_with("expert_parallel") ||
         key == "deepshard.pipeline.balance";
}

std::map<std::string, std::string> values_by_key(const std::vector<std::string>& settings) {
  std::map<std::string, std::string> values;
  for (const std::string& line : settings)
    values[line.substr(0, line.find(' '))] = line.substr(line.find('=') + 2);
  return values;
}

/// Reconstructs the flags of a checkpoint that records none, from its resolved config values.
json flags_from_settings(const std::vector<std::string>& settings, bool same_ranks) {
  std::map<std::string, std::string> values = values_by_key(settings);
  const std::string betas = "optimizer.params.betas";
  if (values.contains(betas + ".0"))
    values[betas] = fmt::format("[{}, {}]", values[betas + ".0"], values[betas + ".1"]);
  json flags = json::object();
  for (const auto& [name, key] :
       {std::pair{"--lr", "optimizer.params.lr"},
        {"--weight-decay", "optimizer.params.weight_decay"},
        {"--betas", betas.c_str()},
        {"--eps", "optimizer.params.eps"},
        {"--max-grad-norm", "gradient_clipping"},
        {"--warmup-steps", "scheduler.params.warmup_num_steps"},
        {"--bf16", "bf16.enabled"},
        {"--fp16", "fp16.enabled"},
        {"--micro-batch", same_ranks ? "train_micro_batch_size_per_gpu" : ""},
        {"--accumulation", same_ranks ? "gradient_accumulation_steps" : ""}}) {
    if (values.contains(key) && values[key] != "false") flags["keys"][key] = {name, values[key]};
  }
  return flags;
}

/// Returns whether the command line has the flag, or one that replaces it.
bool is_replaced(const TrainArguments& arguments, const std::string& flag) {
  for (const auto& [one, other] : {std::pair{"--tokenizer", "--byte-tokens"},
                                   {"--warmup-steps", "--warmup-ratio"},
                                   {"--bf16", "--fp16"},
                                   {"--steps", "--epochs"},
                                   {"--packing", "--no-packing"},
                                   {"--eval-data", "--eval-fraction"},
                                   {"--eval-every", "--eval_strategy"}}) {
    if (flag == one || flag == other) return arguments.is_given(one) || arguments.is_given(other);
  }
  return arguments.is_given(flag);
}

}  // namespace

json flags_to_json(const TrainArguments& arguments, bool follows_recipe) {
  json flags{{"--set", arguments.overrides},
             {"--model-option", arguments.model_options},
             {"recipe", follows_recipe}};
  for_each_flag(arguments, [&](const std::string& name, const auto& field, FlagKind kind) {
    json value = flag_value(field);
    for (json& each : value) {  // a string reads as a list of one
      if (kind == FlagKind::path || name == "--metrics") each = absolute_if_present(each);
    }
    if (!value.is_null() && value != "-") flags[name] = value;
  });
  for (const auto& [key, flag] : arguments.flags.given)
    flags["keys"][key] = {flag.name, flag.value};
  return flags;
}

json metadata_of(const checkpoints::Manifest& manifest) {
  const json metadata = json::parse(manifest.metadata, nullptr, false);
  return metadata.is_object() && metadata.contains("flags") ? metadata : json::object();
}

std::vector<std::string> restore_flags(const checkpoints::Manifest& manifest, int ranks, bool fork,
                                       TrainArguments& arguments) {
  const bool same_ranks = std::ssize(manifest.files) == ranks;
  const json saved =
      metadata_of(manifest).value("flags", flags_from_settings(manifest.settings, same_ranks));
  const auto ending = [](const std::string& file) {
    return std::filesystem::path(file).extension();
  };
  const json saved_data = saved.value("--data", json(""));
  const bool same_data =
      arguments.data.files.empty() || ending(arguments.data.file()) == ending(saved_data.front());
  arguments.flags.recipe = saved.value("recipe", false);
  std::vector<std::string> restored;

  for_each_flag(arguments, [&](const std::string& name, auto& field, FlagKind kind) {
    if (!saved.contains(name) || saved[name] == flag_value(field) || is_replaced(arguments, name) ||
        (kind == FlagKind::of_data && !same_data) || (kind == FlagKind::of_output && fork))
      return;
    for (const json& each : saved[name]) {
      if (kind == FlagKind::path) require_saved_path(name, each);
    }
    set_flag(field, saved[name]);
    restored.push_back(saved[name].is_boolean() ? name
                                                : fmt::format("{} {}", name, saved[name].dump()));
  });
  arguments.flags.restored_ratio = !arguments.is_given("--warmup-ratio");

  const auto restore_list = [&](const char* name, std::vector<std::string>& given,
                                const auto& fits) {
    std::vector<std::string> all;
    for (const std::string& assignment : saved.value(name, std::vector<std::string>())) {
      const std::string key = key_of(assignment);
      if (std::ranges::count(given, key, key_of) > 0 || !fits(key)) continue;
      all.push_back(assignment);
      restored.push_back(fmt::format("{} {}", name, assignment));
    }
    given.insert(given.begin(), all.begin(), all.end());
  };
  const std::vector<std::string> given_overrides = arguments.overrides;
  restore_list("--model-option", arguments.model_options, [](const std::string&) { return true; });
  restore_list("--set", arguments.overrides, [&](const std::string& key) {
    return !arguments.flags.given.contains(key) && (same_ranks || !divides_ranks(key));
  });

  for (const auto& [key, flag] : arguments.flags.given) {
    // A flag wins over a restored block that holds its key.
    const auto holds_key = [&](const std::string& assignment) {
      return key.starts_with(key_of(assignment) + ".");
    };
    if (std::ranges::any_of(arguments.overrides, holds_key) &&
        std::ranges::none_of(given_overrides, holds_key) &&
        std::ranges::count(given_overrides, key, key_of) == 0)
      arguments.overrides.push_back(key + "=auto");
  }

  json keys = saved.value("keys", json::object());
  const auto is_batch = [](const std::string& key) {
    return std::ranges::count(config::kBatchKeys, key) > 0;
  };
  if (std::ranges::any_of(arguments.flags.given | std::views::keys, is_batch) ||
      std::ranges::any_of(given_overrides, is_batch, key_of)) {
    keys.erase(config::kBatchKeys[0]);
  } else if (!same_ranks || std::ranges::any_of(given_overrides, divides_ranks, key_of)) {
    // The global batch size stays, despite another number of data-parallel ranks.
    std::map<std::string, std::string> values = values_by_key(manifest.settings);
    keys[config::kBatchKeys[0]] = {"a global batch of", values[config::kBatchKeys[0]]};
    keys[config::kBatchKeys[1]] = {"--micro-batch", values[config::kBatchKeys[1]]};
  }
  std::string remark;
  for (const auto& [key, flag] : keys.items()) {
    const std::string name = flag.at(0);
    const std::string value = flag.at(1);
    if (key != config::kBatchKeys[0] && is_replaced(arguments, name)) continue;
    arguments.flags.given[key] = {name, value, /*restored=*/true};
    if (name.starts_with("--")) {
      restored.push_back(fmt::format("{} {}", name, value));
    } else {
      remark = fmt::format("(keeping {} {} where possible)", name, value);
    }
  }
  if (!remark.empty()) restored.push_back(remark);
  return restored;
}

}  // namespace deepshard::launcher
