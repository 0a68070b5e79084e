#pragma once

#include <deepshard/data/arguments.h>
#include <deepshard/data/token_file.h>
#include <deepshard/data/tokenizer_files.h>
#include <deepshard/models/architecture.h>

namespace deepshard::data {

/// --data, in any of its formats, as the tokens of one model.
class Corpus {
 public:
  using Print = std::function<void(const std::string&)>;

  /// Throws Error for flags that do not fit the format. A run may go on with its own data, which
  /// `is_known`, even if a new run would refuse it.
  Corpus(DataArguments arguments, const models::Architecture& model, TokenizerFiles tokenizer,
         bool is_known = false);

  /// Text that needs encoding is encoded once for each host, into the cache.
  TokenFile open(const Print& print) const;
  /// Encodes it into a file of the user's. Returns the number of tokens.
  int64_t write(const std::filesystem::path& output) const;

  /// Whether text is read without a tokenizer.
  bool takes_bytes() const { return (format_ == "text" || format_ == "jsonl") && !tokenizer_; }
  bool has_tokenizer() const { return tokenizer_ != nullptr; }

  /// For a trained model. Throws Error if it would get bytes for tokens, without --byte-tokens.
  void refuse_unasked_bytes(const std::string& model) const;

  /// "bytes" or "tokens".
  std::string_view unit() const { return format_ == "text" && !tokenizer_ ? "bytes" : "tokens"; }

 private:
  std::filesystem::path cache_file() const;

  DataArguments arguments_;
  std::string format_;
  int64_t vocabulary_;
  TokenizerFiles files_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::optional<Token> separator_;
};

}  // namespace deepshard::data
