#include <deepshard/checkpoints/catalog.h>
#include <deepshard/launcher/commands/saved_model.h>
#include <deepshard/launcher/train/run_record.h>

namespace deepshard::launcher {

std::optional<SavedModel> SavedModel::of(const checkpoints::Reader& reader,
                                         const std::string& name) {
  const std::optional<RunRecord> record =
      RunRecord::parse(checkpoints::text_of(reader.of_rank(0, "text")));
  if (!record || record->model["model_type"] == RunRecord::kPlugin) return std::nullopt;
  data::TokenizerFiles files{name + "'s tokenizer.json", {}};
  for (const auto& [file, bytes] :
       reader.all_of_rank(0, std::string("tensor/") + RunRecord::kFile)) {
    if (data::TokenizerFiles::is_one(file))
      files.contents[file] = checkpoints::text_of(bytes);  // known names only, so never a path
  }
  return SavedModel{models::Architecture::read({name, record->model}), files};
}

}  // namespace deepshard::launcher
