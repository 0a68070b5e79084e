#include <deepshard/common/text.h>
#include <deepshard/config_schemas/draft.h>

#include <algorithm>

namespace deepshard::config {
namespace {

using enum Finding::Severity;
using enum Finding::Kind;

/// Removes `name` from the top-level `block` (or from the top), and returns its value.
Json take(Draft& draft, const std::string& block, const std::string& name) {
  Json& root = draft.document.root;
  if (!block.empty() && !lookup(root, block).is_object()) return {};
  Json& parent = block.empty() ? root : root[block];
  Json value = parent.value(name, Json());
  parent.erase(name);
  return value;
}

void move_places(Document& document, const std::string& from, const std::string& to) {
  std::vector<std::pair<std::string, Place>> moved;
  const auto note = [&](const auto& entry) {
    moved.emplace_back(to + entry.first.substr(from.size()), entry.second);
  };
  if (const auto exact = document.places.find(from); exact != document.places.end()) note(*exact);
  std::for_each(document.places.lower_bound(from + "."), document.places.lower_bound(from + "/"),
                note);
  document.places.insert(moved.begin(), moved.end());
}

bool is_known(const std::string& path) {
  const std::string_view zero = "zero_optimization.";
  const bool prefixed =
      path.starts_with(zero) &&
      find_key(fmt::format("{}stage3_{}", zero, path.substr(zero.size())), "") != nullptr;
  return prefixed || std::ranges::count(keys(), path, &Key::path) > 0 ||
         std::ranges::count(kOldSpellings, path) > 0;
}

/// Gives known keys their lower-case names, without spaces around them.
void fold_case(Draft& draft, Json& block, const std::string& prefix) {
  std::vector<std::string> names;
  for (const auto& member : block.items()) names.push_back(member.key());
  for (const std::string& name : names) {
    const std::string lower = lower_case(trimmed(name));
    if ((lower == name && !block[name].is_object()) || draft.findings.size() > kMaxFindings ||
        !is_known(prefix + lower))
      continue;
    if (lower != name) {
      if (block.contains(lower)) {
        draft.report(error, syntax, prefix + name, "is given twice, also as {}; remove one", lower);
      } else {
        draft.report(
            warning, unknown, prefix + name,
            "is read as {} here, but not by DeepSpeed; write it in lower case, without spaces",
            lower);
        block[lower] = std::move(block[name]);
        move_places(draft.document, prefix + name, prefix + lower);
      }
      block.erase(name);
    }
    if (block[lower].is_object()) fold_case(draft, block[lower], prefix + lower + ".");
  }
}

void respell(Draft& draft, const std::string& from, const std::string& to, Json value, bool old) {
  if (!lookup(draft.document.root, to).is_null()) {
    return draft.report(error, invalid, from,
                        "is another spelling of {}, also given; keep that one", to);
  }
  if (old) draft.report(warning, deprecated, from, "is deprecated; use {}", to);
  store(draft.document.root, to, std::move(value));
  move_places(draft.document, from, to);
}

void respell_zero(Draft& draft) {
  const std::string zero = "zero_optimization";
  const auto path = [&](std::string_view name) { return fmt::format("{}.{}", zero, name); };
  for (const auto& [name, block] : {std::pair{"cpu_offload", "offload_optimizer"},
                                    std::pair{"cpu_offload_param", "offload_param"}}) {
    const Json value = take(draft, zero, name);
    if (value.is_null() || value == "auto") continue;
    if (const auto on = coerce({.path = name, .type = Type::boolean}, value)) {
      respell(draft, path(name), path(block), {{"device", *on == true ? "cpu" : "none"}}, true);
    } else {
      draft.report(error, invalid, path(name), "is {}, but must be true or false", show(value));
    }
  }
  const std::string old_gather = "stage3_gather_fp16_weights_on_model_save";
  if (Json value = take(draft, zero, old_gather); !value.is_null()) {
    respell(draft, path(old_gather), path("stage3_gather_16bit_weights_on_model_save"),
            std::move(value), true);
  }
  const std::string prefix = path("stage3_");
  for (const Key& key : keys()) {
    if (!key.path.starts_with(prefix)) continue;
    const std::string bare(key.path.substr(prefix.size()));
    if (Json value = take(draft, zero, bare); !value.is_null()) {
      respell(draft, path(bare), std::string(key.path), std::move(value), false);
    }
  }
}

}  // namespace

void fold_names(Draft& draft) {
  Json& root = draft.document.root;
  fold_case(draft, root, "");
  if (Json block = take(draft, "", "bfloat16"); !block.is_null()) {
    if (lookup(root, "bf16").is_null()) {
      respell(draft, "bfloat16", "bf16", std::move(block), true);
    } else {
      draft.report(warning, deprecated, "bfloat16",
                   "is not read, because bf16 is given; remove it");
    }
  }
}

void modernize(Draft& draft) {
  Json& root = draft.document.root;
  fold_names(draft);
  if (const Json on = lookup(root, "zero_optimization"); on.is_boolean()) {
    const int stage = on == true ? 1 : 0;
    draft.report(warning, deprecated, "zero_optimization",
                 R"({} is deprecated; use {{"stage": {}}})", show(on), stage);
    store(root, "zero_optimization.stage", stage);
    if (Json size = take(draft, "", "allgather_size"); !size.is_null()) {
      respell(draft, "allgather_size", "zero_optimization.allgather_bucket_size", std::move(size),
              true);
    }
  }
  respell_zero(draft);

  const std::string shape = "scheduler.params.warmup_type";
  if (const Json& name = lookup(root, shape);
      name.is_string() && name != "auto" && !coerce(*find_key(shape, "WarmupLR"), name)) {
    draft.report(warning, invalid, shape,
                 R"(is {}, which is not "log" or "linear"; as in DeepSpeed, "log" is used)",
                 show(name));
    store(root, shape, "log");
  }
  const std::string torch_adam = "optimizer.params.torch_adam";
  if (const Json& flag = lookup(root, torch_adam); flag.is_string() && flag != "auto" &&
                                                   !flag.get<std::string>().empty() &&
                                                   !coerce(*find_key(torch_adam, "Adam"), flag)) {
    draft.report(warning, invalid, torch_adam,
                 "is {}, which counts as true, as in DeepSpeed; write true", show(flag));
    store(root, torch_adam, true);
  }
}

Json written_settings(const ConfigSource& source) {
  const ResolveOptions options;
  Draft draft{options, parse_document(source.text())};
  fold_names(draft);
  for (const std::string& assignment : source.overrides())
    apply_override(draft.document, assignment);
  modernize(draft);
  return std::move(draft.document.root);
}

}  // namespace deepshard::config
