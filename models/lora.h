#pragma once

#include <deepshard/storage/safetensors.h>

#include <nlohmann/json.hpp>

namespace deepshard::models {

/// The settings of LoRA, with the meaning that they have in PEFT.
struct LoraConfig {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;  ///< PEFT's use_rslora
  /// Each is a module's name in Hugging Face's files, or its end after a dot.
  std::vector<std::string> targets{};

  /// Returns the factor of the low-rank product.
  double scale() const;
  bool adapts(std::string_view module) const;
  bool operator==(const LoraConfig&) const = default;

  /// Returns the settings as PEFT's adapter_config.json has them.
  nlohmann::json json() const;
  /// Reads an adapter_config.json, which `file` names. Throws Error for a kind of adapter or a
  /// setting that would be computed wrongly. `targets` stays empty unless they are a plain list.
  static LoraConfig read(const std::string& file, const nlohmann::json& json);
};

/// Returns whether a parameter belongs to the adapter, rather than to the base model.
bool is_lora_parameter(std::string_view name);

/// PEFT's files put this before the names of Hugging Face's.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

/// A LoRA adapter as PEFT saves it.
struct Adapter {
  /// Throws Error if the folder lacks a file, or holds anything but LoRA's matrices.
  static Adapter open(const std::filesystem::path& folder);

  LoraConfig config;
  storage::Tensors tensors;  ///< by their names in Hugging Face's files
  std::string file;
};

}  // namespace deepshard::models
