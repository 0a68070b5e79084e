#pragma once

#include <deepshard/config_schemas/resolve.h>

#include <array>

namespace deepshard::config {

inline constexpr std::array kBatchKeys{"train_batch_size", "train_micro_batch_size_per_gpu",
                                       "gradient_accumulation_steps"};

inline constexpr const char* kWarmupSteps = "scheduler.params.warmup_num_steps";
inline constexpr const char* kTrainerSchedule = "deepshard.scheduler.name";

/// The command-line flags that correspond to Hugging Face's TrainingArguments.
struct TrainerFlags {
  struct Flag {
    std::string name;
    std::string value;      ///< as JSON
    bool restored = false;  ///< from a checkpoint, so a value in the config overrides it
  };
  std::map<std::string, Flag> given{};  ///< by dotted key
  std::optional<int64_t> steps{};
  std::optional<double> warmup_ratio{};
  std::optional<int64_t> model_width{};
  bool restored_ratio = false;  ///< as Flag::restored
  bool gradient_checkpointing = false;
  /// Whether a config that was written for the Trainer gets its schedule and its exceptions from
  /// weight decay. A run that began without them resumes without them.
  bool recipe = true;
};

/// Fills "auto" as Hugging Face's Trainer would: from the flags, else from its defaults and the
/// model. A flag also supplies a key that is absent. If the config's `lr` is "auto", or it has no
/// optimizer, what it leaves open follows the Trainer's recipe, and it returns true. Throws Error
/// if a flag contradicts the config.
bool apply_trainer_flags(TrainerFlags flags, ConfigSource& source, ResolveOptions& options);

}  // namespace deepshard::config
