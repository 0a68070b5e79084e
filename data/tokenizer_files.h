#pragma once

#include <deepshard/data/tokenizer/tokenizer.h>

#include <filesystem>
#include <map>

namespace deepshard::data {

/// What a model's folder has besides its config and its weights. Saves keep these, and an export
/// writes them back.
struct TokenizerFiles {
  /// From a model's folder, unless `tokenizer`, a tokenizer.json or its folder, is given.
  static TokenizerFiles find(const std::string& model, const std::string& tokenizer);
  static bool is_one(const std::string& name);

  /// Null if there are none, so that tokens are bytes. Throws Error if they are not supported, or
  /// do not fit the vocabulary.
  std::unique_ptr<Tokenizer> open(int64_t vocabulary) const;

  /// Throws Error if tokenizer_config.json makes Transformers encode otherwise than `tokenizer`.
  void require_applied_settings(Tokenizer& tokenizer) const;

  std::string origin;
  std::map<std::string, std::string> contents;  ///< by name
};

}  // namespace deepshard::data
