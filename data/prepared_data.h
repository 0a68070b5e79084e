#pragma once

#include <deepshard/config_schemas/parsing/document.h>
#include <deepshard/data/token_file.h>
#include <deepshard/data/tokenizer_files.h>

namespace deepshard::data {

/// A folder that `deepshard prepare` has written. docs/reference/prepared-data.md describes it.
class PreparedData {
 public:
  static constexpr std::array kArrays{"tokens.npy", "labels.npy", "offsets.npy"};

  /// A token that the tokenizer lists apart from its vocabulary, such as one that starts a turn.
  struct AddedToken {
    int64_t id;
    std::string text;
    bool is_new;  ///< only a template that replaces the model's own uses it
  };

  static bool is_one(const std::filesystem::path& folder);
  /// Throws Error if the folder is damaged, or of a later version.
  explicit PreparedData(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const TokenFile& tokens() const { return tokens_; }
  const TokenFile& labels() const { return labels_; }
  /// Returns where each example starts, and then where the last one ends.
  const std::vector<int64_t>& offsets() const { return offsets_; }

  /// Returns whether all examples are plain texts, which may be cut into several samples.
  bool is_plain_text() const { return field("plain_text") == true; }
  int64_t longest() const { return longest_; }
  /// Returns the file and the line of the longest example, or an empty string.
  std::string place_of_longest() const;
  std::vector<std::string> sources() const;
  /// Returns the added tokens that occur in the data.
  std::vector<AddedToken> added_tokens() const;

  /// Returns the lines that tell the user what will be trained. `name` stands for the data.
  std::vector<std::string> summary(const std::string& name, bool with_example = true) const;

  /// Returns what prepared.json records of a model that has these files and `eos_token_id`s.
  static config::Json checksums_of(const TokenizerFiles& files,
                                   const std::vector<int64_t>& end_tokens);
  /// Throws Error if the data was prepared for a model with other `checksums_of`.
  void require_model(const config::Json& checksums) const;
  /// Throws Error if --chat-template or --eos-token made this data differ from `training`.
  void require_flags_of(const PreparedData& training) const;
  /// Puts the chat template and the stop tokens that replaced the model's own into `files`.
  void amend(TokenizerFiles& files) const;

 private:
  const config::Json& field(std::string_view key) const {
    return config::lookup(description_, key);
  }

  std::filesystem::path folder_;
  config::Json description_;
  TokenFile tokens_;
  TokenFile labels_;
  std::vector<int64_t> offsets_;
  int64_t longest_ = 0;
};

}  // namespace deepshard::data
