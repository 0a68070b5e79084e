#include <deepshard/common/error.h>
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/draft.h>
#include <deepshard/config_schemas/suggestions.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace deepshard {
namespace config {
namespace {

using enum Finding::Severity;
using enum Finding::Kind;

/// Returns the checked `type` of the optimizer or scheduler that contains `path`, or "" if none.
std::string block_type(const Draft& draft, std::string_view path) {
  const Json& type = lookup(draft[top_block(path)], "type");
  return type.is_string() ? type.get<std::string>() : "";
}

/// Lists the parameters of the optimizer or scheduler that contains `path`.
std::string parameters_of(const Draft& draft, std::string_view path) {
  const std::string prefix = fmt::format("{}.params.", top_block(path));
  std::vector<std::string_view> names;
  for (const Key& key : keys()) {
    if (key.path.starts_with(prefix) && find_key(key.path, block_type(draft, path)) == &key)
      names.push_back(last_name(key.path));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

void report_unknown(Draft& draft, const std::string& path, const Json& value) {
  const char* const elsewhere = deepspeed_is_strict(path) ? " (DeepSpeed refuses it)" : "";
  if (std::ranges::count(keys(), path, &Key::path) > 0) {
    draft.report(warning, unknown, path, "is not a parameter of {}, and is ignored{}; remove it",
                 block_type(draft, path), elsewhere);
  } else if (!value.is_null() &&
             (path.starts_with("optimizer.params.") || path.starts_with("scheduler.params."))) {
    // Ignoring a misspelled hyperparameter would train with its default.
    const std::string hint = hint_for_unknown(path);
    draft.report(error, unknown, path, "is not a parameter of {}{}", block_type(draft, path),
                 hint.empty() ? fmt::format("; it has {}", parameters_of(draft, path)) : hint);
  } else {
    draft.report(warning, unknown, path, "is not a known key, and is ignored{}{}", elsewhere,
                 hint_for_unknown(path));
  }
}

void check_members(Draft& draft, const Key& key, const Json& block) {
  if (key.members.empty() || !block.is_object()) return;
  for (const auto& [name, value] : block.items()) {
    if (name.starts_with('_') || std::ranges::count(key.members, name) > 0 ||
        draft.findings.size() > kMaxFindings)
      continue;
    const std::string path = fmt::format("{}.{}", key.path, name);
    draft.report(warning, unknown, path, "is not a known key{}; this block has {}",
                 deepspeed_is_strict(path) ? " (DeepSpeed refuses it)" : "",
                 fmt::join(key.members, ", "));
  }
}

/// Returns whether the value of a key that is not acted on turns its feature on.
bool switched_on(const Json& value) {
  if (value.is_object()) {
    if (value.contains("enabled")) return switched_on(value["enabled"]);
    // Blocks of switches, such as compression_training, are off if all their switches are.
    const auto is_block = [](const Json& member) { return member.is_object(); };
    if (std::none_of(value.begin(), value.end(), is_block)) return !value.empty();
    return std::any_of(value.begin(), value.end(), [](const Json& member) {
      return member.is_object() &&
             switched_on(member.contains("shared_parameters") ? member["shared_parameters"]
                                                              : member);
    });
  }
  return !value.is_null() && value != "none" && value != "auto" &&
         coerce({.path = {}, .type = Type::boolean}, value) != std::optional<Json>(false);
}

/// Returns whether the value is a number that means "off" for this key.
bool is_neutral(std::string_view path, const Json& value) {
  const std::string_view name = last_name(path);
  return (name == "ratio" && value == 1) || (name == "mics_shard_size" && value == -1);
}

void report_support(Draft& draft, const Key& key, const Json& value) {
  if (key.support == Support::applied || is_neutral(key.path, value)) return;
  // Even an empty block turns Reflow on.
  const bool asks = switched_on(value) || (last_name(key.path) == "reflow" && value.is_object());
  if (value.is_string() && key.type == Type::any && is_placeholder(value.get<std::string>())) {
    draft.report(warning, invalid, key.path,
                 "is the unfilled template placeholder {}; fill or remove it", show(value));
  } else if (key.support == Support::idle) {
    draft.report(note, idle, key.path, "has no effect: {}", key.help);
  } else if (asks && key.support == Support::ignored) {
    draft.report(warning, unsupported, key.path, "is not implemented, and is ignored{}{}",
                 key.help.empty() ? "" : "; ", key.help);
  } else if (asks) {
    draft.report(error, unsupported, key.path,
                 "is not implemented, and ignoring it would change the results; {}",
                 key.help.empty() ? "remove it" : key.help);
  }
}

/// Returns the caller's value for an "auto", or null.
Json fill_auto(Draft& draft, const Key& key) {
  const auto text = draft.options.auto_values.find(std::string(key.path));
  if (text != draft.options.auto_values.end()) {
    draft.report(note, defaulted, key.path, R"("auto" becomes {})", text->second);
    draft.filled.emplace(key.path);
    const Json value = Json::parse(text->second, nullptr, false);
    return value.is_discarded() ? Json(text->second) : value;
  }
  draft.unfilled.emplace(key.path);
  if (key.path == "scheduler.params.warmup_max_lr") {
    draft.report(note, defaulted, key.path, R"("auto" becomes the optimizer's lr)");
  } else if (!key.required && key.type != Type::any) {
    const bool open = !draft.options.for_training && draft.options.auto_values.empty();
    draft.report(
        note, defaulted, key.path, R"("auto" {}{})",
        open ? "is left to the application; otherwise it " : "",
        key.fallback.is_null() ? "counts as absent" : "becomes the default, " + show(key.fallback));
  } else if (key.required && !draft.options.for_training) {
    draft.report(note, defaulted, key.path,
                 R"("auto" has no default here, so the application must supply it)");
  }
  return {};
}

void read_block(Draft& draft, const Json& block, const std::string& prefix);

void read_value(Draft& draft, const Key& key, Json value) {
  if (value.is_string() && value != "auto" && key.type != Type::text && key.type != Type::folder &&
      lower_case(trimmed(value.get<std::string>())) == "auto") {
    draft.unlike_deepspeed(key.path, R"(knows only "auto", in lower case and without spaces)");
    value = "auto";
  }
  if (value == "auto" && std::ranges::count(key.choices, "auto") == 0 && key.type != Type::any) {
    value = fill_auto(draft, key);
  }
  if (value.is_null()) return;
  const std::optional<Json> checked = coerce(key, value);
  if (!checked) {
    if (value.is_string() && is_placeholder(value.get<std::string>())) {
      return draft.report(error, invalid, key.path,
                          "is the unfilled template placeholder {}; replace it by {}", show(value),
                          allowed(key));
    }
    // DeepSpeed knows more optimizers and schedulers than these.
    const bool lacking = key.type == Type::choice && key.required && value.is_string();
    return draft.report(error, lacking ? unsupported : invalid, key.path, "is {}, but must be {}",
                        show(value), allowed(key));
  }
  draft.given.emplace(key.path);
  if (key.type == Type::block) {
    store(draft.values, key.path, Json::object());
    return read_block(draft, *checked, std::string(key.path) + ".");
  }
  store(draft.values, key.path, *checked);
  compare_value(draft, key, value, *checked);
  check_members(draft, key, *checked);
  report_support(draft, key, *checked);
}

void read_block(Draft& draft, const Json& block, const std::string& prefix) {
  // A block's type decides which parameters it has, so it is read first.
  const Key* const type = find_key(prefix + "type", "");
  if (type != nullptr) {
    read_value(draft, *type, block.value("type", Json()));
    if (block_type(draft, prefix).empty()) return;
  }
  for (const auto& [name, value] : block.items()) {
    if (draft.findings.size() > kMaxFindings) return;
    const std::string path = prefix + name;
    if (name.starts_with('_') && deepspeed_is_strict(path))
      draft.unlike_deepspeed(path, "refuses comments in this block; move it to the top level");
    if (name.starts_with('_') || name == "$schema" || (type != nullptr && name == "type")) continue;
    const Key* key = find_key(path, block_type(draft, path));
    if (key != nullptr && name.find('.') != std::string::npos) {
      draft.report(warning, unknown, path, "is ignored: write nested blocks, not a dotted name");
    } else if (key != nullptr) {
      read_value(draft, *key, value);
    } else {
      report_unknown(draft, path, value);
    }
  }
}

/// Returns whether a row applies: it is for the chosen type, and its optional block is present.
bool applies(const Draft& draft, const Key& key) {
  const std::string_view block = top_block(key.path);
  const bool typed = block == "optimizer" || block == "scheduler";
  if (typed && draft[block].is_null()) return false;
  const std::string type = block_type(draft, key.path);
  if (typed && type.empty()) return last_name(key.path) == "type";
  return find_key(key.path, type) == &key;
}

void fill_defaults(Draft& draft) {
  for (const Key& key : keys()) {
    if (!applies(draft, key) || !draft[key.path].is_null()) continue;
    if (!key.fallback.is_null()) store(draft.values, key.path, key.fallback);
    if (!key.required || draft.rejected.contains(key.path)) continue;
    if (!draft.unfilled.contains(key.path)) {
      draft.report(error, invalid, key.path, "is required: {}", allowed(key));
    } else if (draft.options.for_training) {
      draft.report(error, invalid, key.path, R"(is "auto", but nothing supplies it; give {})",
                   allowed(key));
    }
  }
}

void supply_optimizer(Draft& draft) {
  Json& root = draft.document.root;
  const auto replace = [&](const char* block) {
    if (!lookup(root, block).is_null())
      draft.report(warning, idle, block, "has no effect: the application supplies its own");
    root.erase(block);
  };
  if (draft.options.client_schedule) replace("scheduler");
  if (draft.options.client_optimizer) {
    replace("optimizer");
    return apply_override(draft.document,
                          R"(optimizer={"type": "SGD"})");  // stands for any without betas
  }
  if (const Json& block = lookup(root, "optimizer"); !block.is_null() && block != Json::object()) {
    return;
  }
  root.erase("optimizer");
  if (!draft.options.default_optimizer.empty()) {
    apply_override(draft.document, "optimizer=" + draft.options.default_optimizer);
    draft.report(note, defaulted, "optimizer", "is absent, so {} is used",
                 draft.options.default_optimizer);
  } else if (draft.options.for_training) {
    draft.report(
        error, invalid, "optimizer",
        R"(is absent; add "optimizer": {{"type": "AdamW"}}, or set Options::default_optimizer)");
  }
}

Config to_config(const Draft& draft) {
  Config config;
  for (const Key& key : keys()) {
    const Json& value = draft[key.path];
    if (key.store.write == nullptr || value.is_null() || !applies(draft, key)) continue;
    key.store.write(config, key.type != Type::choice
                                ? value
                                : Json(std::ranges::find(key.choices, value.get<std::string>()) -
                                       key.choices.begin()));
  }
  config.scheduler.max_lr_from_optimizer = config.scheduler.type == SchedulerType::warmup &&
                                           !draft.given.contains("scheduler.params.warmup_max_lr");
  config.zero.overlap_comm_on_gpu =
      config.zero.overlap_comm || !draft.given.contains("zero_optimization.overlap_comm");
  config.activations.enabled =
      draft.given.contains("activation_checkpointing") || config.activations.budget > 0;
  return config;
}

std::vector<Setting> list_settings(const Draft& draft) {
  using enum Setting::Origin;
  std::vector<Setting> settings;
  for (const Key& key : keys()) {
    const Json& value = draft[key.path];
    if (key.type == Type::block || value.is_null() || !applies(draft, key)) continue;
    const auto place = draft.document.places.find(key.path);
    const int64_t line = place == draft.document.places.end() ? 0 : place->second.name.line;
    Setting::Origin origin = value == key.fallback ? fallback : derived;
    if (draft.given.contains(key.path)) origin = line > 0 ? file : override;
    if (draft.filled.contains(key.path) || draft.unfilled.contains(key.path)) origin = automatic;
    const auto reports_no_effect = [&](const Finding& finding) {
      return finding.kind == idle && finding.key == key.path;
    };
    const bool acts =
        key.support == Support::applied && std::ranges::none_of(draft.findings, reports_no_effect);
    settings.push_back({std::string(key.path),
                        value.dump(-1, ' ', false, Json::error_handler_t::replace), origin, line,
                        acts ? key.subsystem : ""});
  }
  return settings;
}

}  // namespace
}  // namespace config

void Resolution::require_valid(const std::string& source_name) const {
  if (valid()) return;
  std::string errors;
  for (const Finding& finding : findings) {
    // A misspelt key is often the cause of an error, so warnings go with it.
    if (finding.severity != Finding::Severity::note)
      errors += "\n" + illustrate(finding, source_name);
  }
  throw Error("the config is not valid:" + errors);
}

bool Resolution::valid() const {
  return std::ranges::count(findings, Finding::Severity::error, &Finding::severity) == 0;
}

const Setting* Resolution::find(std::string_view key) const {
  const auto found = std::ranges::find(settings, key, &Setting::key);
  return found == settings.end() ? nullptr : &*found;
}

Resolution resolve(const ConfigSource& source, const ResolveOptions& options) {
  using namespace config;
  Draft draft{options, parse_document(source.text())};
  if (draft.document.complete) fold_names(draft);
  for (const std::string& assignment : source.overrides())
    apply_override(draft.document, assignment);
  if (draft.document.complete) {
    modernize(draft);
    supply_optimizer(draft);
  }
  if (!draft.document.complete) return {{}, std::move(draft.document.faults), "{}"};
  draft.findings.insert(draft.findings.end(), draft.document.faults.begin(),
                        draft.document.faults.end());
  if (!options.for_training) {
    draft.findings.insert(draft.findings.end(), draft.document.incompatibilities.begin(),
                          draft.document.incompatibilities.end());
    if (!draft.document.plain_json)
      draft.report(note, syntax, "",
                   "the file is not plain JSON, which Hugging Face's Trainer needs");
  }

  read_block(draft, draft.document.root, "");
  if (draft.findings.size() > kMaxFindings) {
    draft.report(error, invalid, "", "there are more than {} findings, so this is hardly a config",
                 kMaxFindings);
    return {{}, std::move(draft.findings), "{}"};
  }
  fill_defaults(draft);
  apply_rules(draft);
  std::ranges::stable_sort(draft.findings, {}, [](const Finding& finding) {
    return std::pair(finding.severity, finding.line);
  });
  return {to_config(draft), draft.findings,
          draft.values.dump(-1, ' ', false, Json::error_handler_t::replace), list_settings(draft)};
}

}  // namespace deepshard
