#include <deepshard/checkpoints/catalog.h>
#include <deepshard/checkpoints/folder.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/run_record.h>
#include <deepshard/models/families.h>

#include <ranges>

namespace deepshard::launcher {
namespace {

bool changes_model(nlohmann::json json, const std::string& key, const nlohmann::json& value,
                   const models::DecoderConfig& before) {
  json[key] = value;
  try {
    return models::read_family("", json) != before;
  } catch (const Error&) {
    return true;
  }
}

std::optional<RunRecord::Best> best_until(const std::filesystem::path& checkpoint) {
  try {
    const std::optional<RunRecord> record = RunRecord::of(checkpoints::Reader(checkpoint));
    return record ? record->best : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // whoever opens it will report the damage
  }
}

}  // namespace

std::optional<std::filesystem::path> find_best(const std::filesystem::path& folder) {
  const std::vector<std::filesystem::path> all = checkpoints::list(folder);
  const std::optional<RunRecord::Best> best = all.empty() ? std::nullopt : best_until(all.back());
  if (!best) return std::nullopt;
  // A run that went back to an earlier checkpoint may have taken that step twice.
  for (const std::filesystem::path& checkpoint : std::views::reverse(all)) {
    if (checkpoint.string().ends_with(fmt::format("-step-{}", best->step)) &&
        best_until(checkpoint) == best)
      return checkpoint;
  }
  return std::nullopt;
}

std::string RunRecord::text() const {
  nlohmann::json all{
      {"deepshard_train", 1}, {"model", model}, {"data", data}, {"bad_updates", bad_steps}};
  if (!lora.is_null()) all["lora"] = lora;
  if (!base.checksum.empty())
    all["base"] = {{"name", base.name}, {"folder", base.folder}, {"checksum", base.checksum}};
  if (position) all["position"] = *position;
  if (best) all["best"] = {{"loss", best->loss}, {"step", best->step}, {"data", best->data}};
  return all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<RunRecord> RunRecord::of(const checkpoints::Reader& checkpoint) {
  const auto all =
      nlohmann::json::parse(checkpoints::text_of(checkpoint.of_rank(0, "text")), nullptr, false);
  if (!all.is_object() || !all.contains("deepshard_train")) return std::nullopt;
  RunRecord record{all.at("model"), all.at("data"), all.at("bad_updates"),
                   all.value("lora", nlohmann::json())};
  record.position = all.value("position", checkpoint.manifest().counters.samples);
  if (const auto found = all.find("base"); found != all.end())
    record.base = {found->at("name"), found->at("folder"), found->at("checksum")};
  if (const auto found = all.find("best"); found != all.end())
    record.best = {found->at("loss"), found->at("step"), found->at("data")};
  return record;
}

void RunRecord::require_model_of(const RunRecord& saved, const std::string& path) const {
  constexpr const char* kRemedy =
      "resume with the same, or start a new run from its weights with deepshard export and --model";
  if (saved.model["model_type"] != model["model_type"])
    fail("{} is a checkpoint of a {} model, not of a {} one; {}", path,
         saved.model["model_type"].dump(), model["model_type"].dump(), kRemedy);
  if (model["model_type"] == kPlugin) return;
  // Two config.json files may spell the same model in different ways.
  const models::DecoderConfig trained = models::read_family(path, saved.model);
  if (models::read_family("config.json", model) == trained) return;
  nlohmann::json keys = model;
  keys.update(saved.model);
  for (const auto& entry : keys.items()) {
    const nlohmann::json was = saved.model.value(entry.key(), nlohmann::json());
    const nlohmann::json is = model.value(entry.key(), nlohmann::json());
    if (was != is && changes_model(saved.model, entry.key(), is, trained))
      fail("{} is a checkpoint of a model whose {} is {}, not {}; {}", path, entry.key(),
           config::show(was), config::show(is), kRemedy);
  }
  fail("{} is a checkpoint of a model with another config.json; {}", path, kRemedy);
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
