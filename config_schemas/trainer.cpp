#include <deepshard/config_schemas/document.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/config_schemas/trainer.h>

#include <cmath>

namespace deepshard::config {
namespace {

constexpr const char* kMicroBatch = "train_micro_batch_size_per_gpu";
constexpr const char* kWarmupSteps = "scheduler.params.warmup_num_steps";

std::map<std::string, std::string> trainer_defaults(const TrainerFlags& flags) {
  // The Trainer's warm-up of 0 steps would fail in DeepSpeed.
  std::map<std::string, std::string> values{
      {"optimizer.params.lr", "5e-5"}, {"optimizer.params.weight_decay", "0"}, {kWarmupSteps, "1"}};
  if (flags.steps) values["scheduler.params.total_num_steps"] = std::to_string(*flags.steps);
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

}  // namespace

void play_trainer(TrainerFlags flags, ConfigSource& source, ResolveOptions& options) {
  options.default_optimizer = R"({"type": "AdamW"})";
  options.auto_values = trainer_defaults(flags);
  const Resolution written = resolve(source, {});
  if (written.settings.empty()) return;  // it cannot be read, as the caller will hear
  if (flags.warmup_ratio && flags.steps) {
    const double steps =
        std::max(1.0, std::ceil(*flags.warmup_ratio * static_cast<double>(*flags.steps)));
    flags.given[kWarmupSteps] = {"--warmup-ratio", fmt::format("{:.0f}", steps)};
  }
  for (const auto& [key, flag] : flags.given) {
    const Setting* setting = written.find(key);
    const bool is_explicit = setting != nullptr && (setting->origin == Setting::Origin::file ||
                                                    setting->origin == Setting::Origin::override);
    if (is_explicit && Json::parse(setting->value) != Json::parse(flag.value)) {
      fail(R"({} asks for {}, but the config's {} is {}; make that "auto", or drop the flag)",
           flag.name, flag.value, key, setting->value);
    }
    if (key.starts_with("scheduler.") && setting == nullptr)
      fail("{} needs a scheduler with a warm-up in the config, such as WarmupLR", flag.name);
    if (key.starts_with("optimizer.") && written.find("optimizer.type") == nullptr)
      source.set("optimizer.type=AdamW");
    if (!is_explicit) source.set(key + "=auto");
    options.auto_values[key] = flag.value;
  }
  // A global batch in the config decides the micro-batch; only without one does the default apply.
  const Resolution batch = resolve(source, {.auto_values = options.auto_values});
  if (batch.valid() && batch.find(kMicroBatch) == nullptr &&
      batch.find("train_batch_size") == nullptr) {
    source.set(std::string(kMicroBatch) + "=auto");
    options.auto_values[kMicroBatch] = "8";
  }
}

}  // namespace deepshard::config
