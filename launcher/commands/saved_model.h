#pragma once

#include <deepshard/checkpoints/reader.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/models/architecture.h>

namespace deepshard::launcher {

/// A save that `train` made of a built-in model.
struct SavedModel {
  /// Nothing for a plug-in's or another program's.
  static std::optional<SavedModel> of(const checkpoints::Reader& save, const std::string& name);

  models::Architecture architecture;
  data::TokenizerFiles tokenizer;
};

}  // namespace deepshard::launcher
