#pragma once

#include <deepshard/checkpoints/reader.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/models/architecture.h>

namespace deepshard::launcher {

/// The architecture and the tokenizer in a checkpoint that `train` wrote for a built-in model.
struct SavedModel {
  /// Returns nullopt for a checkpoint of a plug-in or of another application.
  static std::optional<SavedModel> of(const checkpoints::Reader& reader, const std::string& name);

  models::Architecture architecture;
  data::TokenizerFiles tokenizer;
};

}  // namespace deepshard::launcher
