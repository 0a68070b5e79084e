#include <deepshard/common/fail.h>
#include <deepshard/models/config_reader.h>
#include <deepshard/models/lora.h>

#include <cmath>
#include <set>

namespace deepshard::models {
namespace {

/// Refuses every setting that is switched on, except for those that are known to be applied or to
/// change nothing. Thus a variant that a later PEFT adds is refused too.
void refuse_other_variants(const ConfigReader& in, const config::Json& json) {
  static const std::set<std::string> known{"r",
                                           "lora_alpha",
                                           "lora_dropout",
                                           "use_rslora",
                                           "target_modules",
                                           "exclude_modules",
                                           "layers_to_transform",
                                           "layers_pattern",
                                           "peft_type",
                                           "task_type",
                                           "bias",
                                           "init_lora_weights",
                                           "fan_in_fan_out",
                                           "auto_mapping",
                                           "base_model_name_or_path",
                                           "revision",
                                           "inference_mode",
                                           "peft_version",
                                           "megatron_core",
                                           "qalora_group_size",
                                           "eva_config",
                                           "runtime_config",
                                           "ensure_weight_tying"};
  if (in["peft_type"] != "LORA")
    in.refuse("peft_type", R"("LORA", as no other kind of adapter is supported)");
  in.only("task_type", "CAUSAL_LM");
  in.only("bias", "none");
  // The other initializations also change the base weights.
  const config::Json& start = in["init_lora_weights"];
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    in.refuse(
        "init_lora_weights",
        "one that leaves the base weights alone; convert the adapter to plain LoRA with PEFT");
  for (const auto& [key, value] : json.items()) {
    if (!known.contains(key) && !value.empty() && value != false)
      in.refuse(key,
                "unset, as only plain LoRA is supported; merge the adapter with PEFT, and train "
                "the result");
  }
}

}  // namespace

double LoraConfig::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

bool LoraConfig::adapts(std::string_view module) const {
  return std::ranges::any_of(targets, [&](const std::string& target) {
    return module == target || module.ends_with("." + target);
  });
}

config::Json LoraConfig::json() const {
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"r", rank},
          {"lora_alpha", alpha},
          {"lora_dropout", dropout},
          {"use_rslora", rank_stabilized},
          {"target_modules", targets},
          {"bias", "none"}};
}

LoraConfig LoraConfig::read(const std::string& file, const config::Json& json) {
  const ConfigReader in(file, json);
  refuse_other_variants(in, json);
  LoraConfig c;
  in.size("r", c.rank, 1 << 16);
  in.positive("lora_alpha", c.alpha);
  in.fraction("lora_dropout", c.dropout);
  in.flag("use_rslora", c.rank_stabilized);
  const config::Json& targets = in["target_modules"];
  if (targets.is_array() &&
      std::all_of(targets.begin(), targets.end(), std::mem_fn(&config::Json::is_string)) &&
      in["exclude_modules"].empty() && in["layers_to_transform"].empty())
    targets.get_to(c.targets);
  return c;
}

bool is_lora_parameter(std::string_view name) {
  return name.ends_with(".lora_A.weight") || name.ends_with(".lora_B.weight");
}

Adapter Adapter::open(const std::filesystem::path& folder) {
  const std::filesystem::path settings = folder / "adapter_config.json";
  const std::filesystem::path weights = folder / "adapter_model.safetensors";
  for (const std::filesystem::path& needed : {settings, weights}) {
    if (!std::filesystem::exists(needed))
      fail(
          "{} is absent; an adapter is a folder that PEFT's save_pretrained, or deepshard export "
          "--adapter, has written",
          needed.string());
  }
  Adapter adapter{LoraConfig::read(settings, config::read_object(settings)), {}, weights};
  std::set<std::string> modules;
  for (const auto& [stored, tensor] : storage::read_safetensors(weights)) {
    if (!stored.starts_with(kPeftPrefix) || !is_lora_parameter(stored))
      fail(
          "{} holds {}, but only LoRA on the blocks' linear layers is supported; merge the adapter "
          "with PEFT, and train the result",
          adapter.file, config::show(stored));
    const std::string name = stored.substr(kPeftPrefix.size());
    modules.insert(name.substr(0, name.rfind(".lora_")));
    adapter.tensors[name] = tensor;
  }
  if (modules.empty())
    fail(
        "{} holds no tensors, as happens when an adapter is saved at ZeRO stage 3 without "
        "gathering it; save it again",
        adapter.file);
  std::vector<std::string>& targets = adapter.config.targets;
  if (targets.empty()) targets.assign(modules.begin(), modules.end());
  return adapter;
}

}  // namespace deepshard::models
