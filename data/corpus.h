#pragma once

#include <deepshard/data/arguments.h>
#include <deepshard/data/token_file.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/models/architecture.h>

namespace deepshard::data {

/// Returns the folder in which data of one kind is cached.
std::filesystem::path cache_folder(const std::string& kind);

/// Provides a file of text, JSON Lines or tokens as the tokens of one model.
class Corpus {
 public:
  using Print = std::function<void(const std::string&)>;

  /// Returns whether --data is one file of token ids.
  static bool holds_tokens(const DataArguments& arguments);
  /// Returns whether --data is one uncompressed file of text, or of JSON Lines with only plain
  /// texts. Apart from tokens, this class reads nothing else.
  static bool holds_plain_text(const DataArguments& arguments);

  /// Throws Error for flags that do not fit the format. A run that `resumes` may continue with its
  /// data even if a new run would refuse it.
  Corpus(DataArguments arguments, const models::Architecture& model, TokenizerFiles tokenizer,
         bool resumes = false);

  /// Opens the tokens. Text that needs a tokenizer is encoded once per host, into the cache.
  TokenFile open(const Print& print) const;
  /// Encodes the text into `output`, and returns the number of tokens.
  int64_t write(const std::filesystem::path& output) const;

  /// Returns whether text is read without a tokenizer.
  bool takes_bytes() const { return (format_ == "text" || format_ == "jsonl") && !tokenizer_; }
  bool has_tokenizer() const { return tokenizer_ != nullptr; }

  /// Returns whether a tokenizer encodes several texts, which then follow each other.
  bool joins_texts() const { return format_ == "jsonl" && tokenizer_; }
  /// Returns whether the tokenizer would get carriage returns, in the first MiB of a text file.
  bool has_carriage_returns() const;

  /// Throws Error if a new run's text spells the BOS token that the tokenizer adds too.
  void refuse_second_bos(const TokenFile& tokens) const;

  /// Throws Error if a pretrained model would get bytes in place of its tokens, unless
  /// --byte-tokens asks for that.
  void refuse_unasked_bytes(const std::string& model) const;

  /// Returns "bytes" or "tokens", for messages.
  std::string_view unit() const { return format_ == "text" && !tokenizer_ ? "bytes" : "tokens"; }

 private:
  std::filesystem::path cache_file() const;

  DataArguments arguments_;
  std::string format_;
  int64_t vocabulary_;
  TokenizerFiles files_;
  bool resumes_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::optional<Token> separator_;
};

}  // namespace deepshard::data
