#include <deepshard/engine/saves/catalog.h>
#include <deepshard/launcher/run_record.h>
#include <deepshard/launcher/saved_model.h>

namespace deepshard::launcher {

std::optional<SavedModel> SavedModel::of(const saves::Reader& save, const std::string& name) {
  const std::optional<RunRecord> record = RunRecord::parse(saves::text_of(save.of_rank(0, "text")));
  if (!record || record->model["model_type"] == RunRecord::kPlugin) return std::nullopt;
  TokenizerFiles files{name + "'s tokenizer.json", {}};
  for (const auto& [file, bytes] : save.all_of_rank(0, std::string("tensor/") + RunRecord::kFile)) {
    if (TokenizerFiles::is_one(file))
      files.contents[file] = saves::text_of(bytes);  // and so no other path
  }
  return SavedModel{models::Architecture::read({name, record->model}), files};
}

}  // namespace deepshard::launcher
