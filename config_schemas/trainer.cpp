#include <deepshard/common/fail.h>
#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/config_schemas/trainer.h>

#include <cmath>
#include <utility>

namespace deepshard::config {
namespace {

constexpr const char* kMicroBatch = kBatchKeys[1];
constexpr const char* kTrainerWarmup = "deepshard.scheduler.warmup_steps";
constexpr const char* kTrainerTotal = "deepshard.scheduler.total_steps";

std::map<std::string, std::string> trainer_defaults(const TrainerFlags& flags) {
  // The Trainer's warm-up of 0 steps would fail in DeepSpeed.
  std::map<std::string, std::string> values{
      {"optimizer.params.lr", "5e-5"}, {"optimizer.params.weight_decay", "0"}, {kWarmupSteps, "1"}};
  for (const char* key : {"scheduler.params.total_num_steps", kTrainerTotal}) {
    if (flags.steps) values[key] = std::to_string(*flags.steps);
  }
  if (flags.model_width) {
    const auto width = static_cast<double>(*flags.model_width);
    const auto size = [](double elements) {
      return fmt::format("{:.0f}", std::floor(std::min(elements, 1e15)));
    };
    values["zero_optimization.reduce_bucket_size"] = size(width * width);
    values["zero_optimization.stage3_prefetch_bucket_size"] = size(0.9 * width * width);
    values["zero_optimization.stage3_param_persistence_threshold"] = size(10 * width);
  }
  return values;
}

bool is_explicit(const Setting* setting) {
  return setting != nullptr &&
         (setting->origin == Setting::Origin::file || setting->origin == Setting::Origin::override);
}

/// Returns whether a flag for this key would have an effect, and contradict nothing.
bool has_place_for(const Resolution& written, const std::string& key) {
  const Setting* setting = written.find(key);
  if (key == "optimizer.params.lr" && is_explicit(written.find("scheduler.params.warmup_max_lr")))
    return false;
  if (key == kTrainerSchedule && written.find("scheduler.type") != nullptr) return false;
  if (key == kWarmupSteps && written.find("scheduler.type") == nullptr)
    return !is_explicit(written.find(kTrainerWarmup));
  if (key.ends_with("16.enabled")) {
    const Setting* other = written.find(key.starts_with("bf") ? "fp16.enabled" : "bf16.enabled");
    if (other != nullptr && other->value == "true") return false;
  }
  return !is_explicit(setting) && (setting != nullptr || !key.starts_with("scheduler."));
}

void require_agreement(const TrainerFlags::Flag& flag, const Setting* setting) {
  if (!is_explicit(setting) || Json::parse(setting->value) == Json::parse(flag.value)) return;
  fail(R"({} asks for {}, but the config's {} is {}; make that "auto", or drop the flag)",
       flag.name, flag.value, setting->key, setting->value);
}

/// Checks --lr-scheduler against the config's own `scheduler` block, which has the last word.
void defer_to_scheduler_block(TrainerFlags& flags, const Setting& block) {
  // DeepSpeed's shortest warm-up is one step.
  if (const auto warmup = flags.given.find(kWarmupSteps);
      warmup != flags.given.end() && warmup->second.value == "0")
    warmup->second.value = "1";
  const auto flag = flags.given.extract(kTrainerSchedule);
  static const std::map<std::string, std::string> alike{
      {R"("WarmupDecayLR")", R"("linear")"},
      {R"("WarmupCosineLR")", R"("cosine")"},
      {R"("WarmupLR")", R"("constant_with_warmup")"}};
  if (!flag || (alike.contains(block.value) && alike.at(block.value) == flag.mapped().value))
    return;
  fail("{} asks for {}, but the config's scheduler is {}; remove that block, or drop the flag",
       flag.mapped().name, flag.mapped().value, block.value);
}

bool follows_recipe(const TrainerFlags& flags, const Resolution& written) {
  const Setting* lr = written.find("optimizer.params.lr");
  return flags.recipe && (lr == nullptr || lr->origin == Setting::Origin::automatic);
}

/// Gives the Trainer's schedule and weight decay to a config that leaves them open.
void apply_recipe(TrainerFlags& flags, const Resolution& written, ConfigSource& source,
                  ResolveOptions& options) {
  const auto supply = [&](const std::string& key, const std::optional<std::string>& value) {
    if (is_explicit(written.find(key))) return;
    source.set(key + "=auto");
    if (value) options.auto_values[key] = *value;
  };
  const bool for_trainer = follows_recipe(flags, written);
  if (for_trainer && !is_explicit(written.find("deepshard.parameter_groups")))
    supply("deepshard.decay_biases_and_norms", "false");
  if (const Setting* block = written.find("scheduler.type"))
    return defer_to_scheduler_block(flags, *block);
  if (!for_trainer && !flags.given.contains(kTrainerSchedule) &&
      written.find(kTrainerSchedule) == nullptr)
    return;
  supply(kTrainerSchedule, R"("linear")");
  supply(kTrainerTotal, std::nullopt);
  const auto warmup = flags.given.extract(kWarmupSteps);
  if (!warmup) return;
  const auto schedule = flags.given.find(kTrainerSchedule);
  if (schedule != flags.given.end() && schedule->second.value == R"("constant")" &&
      warmup.mapped().value != "0")
    fail("{} has no effect on a constant schedule; drop it, or pass {} constant_with_warmup",
         warmup.mapped().name, schedule->second.name);
  flags.given[kTrainerWarmup] = warmup.mapped();
}

bool apply_flags(TrainerFlags flags, ConfigSource& source, ResolveOptions& options) {
  options.default_optimizer = R"({"type": "AdamW", "params": {"lr": "auto"}})";
  options.auto_values = trainer_defaults(flags);
  const Resolution written = resolve(source, {.optional_batch = true});
  if (written.settings.empty())
    return false;  // the caller's own resolve reports why it is unreadable
  // A flag must not hide a fault in the file.
  for (const Finding& finding : written.findings) {
    if (finding.severity == Finding::Severity::error &&
        (finding.key == "optimizer" || finding.key == "optimizer.type" ||
         flags.given.contains(finding.key)))
      return false;
  }
  std::erase_if(flags.given, [&](const auto& entry) {
    return entry.second.restored && !has_place_for(written, entry.first);
  });
  if (flags.warmup_ratio && flags.steps &&
      (!flags.restored_ratio || has_place_for(written, kWarmupSteps))) {
    const double steps = std::ceil(*flags.warmup_ratio * static_cast<double>(*flags.steps));
    flags.given[kWarmupSteps] = {"--warmup-ratio", fmt::format("{:.0f}", steps)};
  }
  apply_recipe(flags, written, source, options);
  if (flags.gradient_checkpointing && !written.config.activations.enabled)
    source.set("activation_checkpointing={}");
  bool has_optimizer = written.find("optimizer.type") != nullptr;
  for (const auto& [key, flag] : flags.given) {
    const Setting* setting = written.find(key);
    require_agreement(flag, setting);
    if (key == "optimizer.params.lr")
      require_agreement(flag, written.find("scheduler.params.warmup_max_lr"));
    if (key == kWarmupSteps && setting == nullptr) {
      if (flag.restored || (flag.name == "--warmup-ratio" && flags.restored_ratio)) continue;
      fail("{} needs a scheduler with a warm-up in the config, such as WarmupLR, or --lr-scheduler",
           flag.name);
    }
    if (key.starts_with("optimizer.") && !std::exchange(has_optimizer, true))
      source.set("optimizer=" + options.default_optimizer);
    if (!is_explicit(setting)) source.set(key + "=auto");
    options.auto_values[key] = flag.value;
  }
  // A global batch in the config decides the micro-batch; only without one does the default apply.
  const Resolution batch =
      resolve(source, {.auto_values = options.auto_values, .optional_batch = true});
  if (batch.valid() && batch.find(kMicroBatch) == nullptr &&
      batch.find("train_batch_size") == nullptr) {
    source.set(std::string(kMicroBatch) + "=auto");
    options.auto_values[kMicroBatch] = "8";
  }
  return follows_recipe(flags, written);
}

}  // namespace

bool apply_trainer_flags(TrainerFlags flags, ConfigSource& source, ResolveOptions& options) {
  const auto is_restored = [&](const char* key) {
    return flags.given.contains(key) && flags.given[key].restored;
  };
  // Restored batch sizes are dropped, the last one first, until the three sizes agree.
  for (unsigned dropped = 0; dropped < 8 && std::ranges::any_of(kBatchKeys, is_restored);
       ++dropped) {
    TrainerFlags fewer = flags;
    for (size_t i = 0; i < kBatchKeys.size(); ++i) {
      if ((dropped & 4U >> i) != 0 && is_restored(kBatchKeys[i])) fewer.given.erase(kBatchKeys[i]);
    }
    ConfigSource tried = source;
    ResolveOptions with = options;
    apply_flags(fewer, tried, with);
    if (!resolve(tried, with).valid()) continue;
    flags = std::move(fewer);
    break;
  }
  return apply_flags(std::move(flags), source, options);
}

}  // namespace deepshard::config
