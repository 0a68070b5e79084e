#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/run_record.h>

namespace deepshard::launcher {

std::string RunRecord::text() const {
  return nlohmann::json{
      {"deepshard_train", 1}, {"model", model}, {"data", data}, {"bad_updates", bad_steps}}
      .dump();
}

std::optional<RunRecord> RunRecord::parse(const std::string& text) {
  const auto all = nlohmann::json::parse(text, nullptr, false);
  if (!all.is_object() || !all.contains("deepshard_train")) return std::nullopt;
  return RunRecord{all.at("model"), all.at("data"), all.at("bad_updates")};
}

void RunRecord::require_model_of(const RunRecord& saved, const std::string& path) const {
  constexpr const char* kRemedy =
      "resume with the same, or start a new run from its weights with deepshard export and --model";
  if (saved.model["model_type"] != model["model_type"])
    fail("{} is a checkpoint of a {} model, not of a {} one; {}", path,
         saved.model["model_type"].dump(), model["model_type"].dump(), kRemedy);
  for (const auto& [key, value] : saved.model.items()) {
    if (key.ends_with("_pdrop") || key.ends_with("_dropout") || key.ends_with("_token_id") ||
        key == "initializer_range" || model.value(key, value) == value)
      continue;
    fail("{} is a checkpoint of a model whose {} is {}, not {}; {}", path, key, value.dump(),
         model[key].dump(), kRemedy);
  }
}

void RunRecord::require_data_of(const RunRecord& saved, const std::string& path) const {
  constexpr const char* kRemedy =
      "resume with the same, or pass --ignore-changes to continue anyway";
  for (const auto& [key, value] : saved.data.items()) {
    if (data.value(key, value) == value) continue;
    if (key.starts_with("--data"))
      fail("{} was trained on other data than this --data; {}", path, kRemedy);
    fail("{} was trained with {} {}, not {}; {}", path, key, value.dump(), data[key].dump(),
         kRemedy);
  }
}

}  // namespace deepshard::launcher
