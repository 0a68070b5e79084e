#pragma once

#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/data/tokenizer/tokenizer.h>

#include <filesystem>
#include <map>

namespace deepshard::data {

/// The files of a model's folder other than its config and its weights. Checkpoints store these,
/// and an export writes them back.
struct TokenizerFiles {
  /// Reads the files from the model's folder, or from `tokenizer` if that is given. It may be a
  /// tokenizer.json or its folder. Unless it has a generation_config.json, the model's stays.
  static TokenizerFiles find(const std::string& model, const std::string& tokenizer);
  /// Returns whether `name` is the name of one of these files.
  static bool is_one(const std::string& name);

  /// Builds the tokenizer, or returns null if there is none and tokens are bytes. Throws Error if
  /// the files are not supported, or do not fit the vocabulary.
  std::unique_ptr<Tokenizer> open(int64_t vocabulary) const;

  /// Throws Error if tokenizer_config.json makes Transformers encode differently from `tokenizer`.
  void require_applied_settings(Tokenizer& tokenizer) const;

  /// Returns whether the files define a tokenizer, even one that `open` does not support.
  bool has_vocabulary() const;
  /// Returns a checksum of the file that holds the vocabulary.
  std::string checksum() const;
  /// Returns generation_config.json, or an empty object.
  config::Json generation_config() const;
  /// Returns the `eos_token_id`s of that file.
  std::vector<int64_t> generation_end_tokens() const;
  void set_generation_end_tokens(const config::Json& tokens);
  /// Returns the default chat template, or an empty string.
  std::string chat_template() const;
  /// An empty text removes the template.
  void set_chat_template(const std::string& text);

  std::string origin;
  std::map<std::string, std::string> contents;  ///< by name
};

}  // namespace deepshard::data
