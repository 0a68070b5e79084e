#pragma once

#include <deepshard/common/error.h>
#include <deepshard/data/tokenizer/merges.h>
#include <deepshard/data/tokenizer/pattern.h>

#include <array>
#include <optional>
#include <span>

namespace deepshard::data {

/// The error for a byte that has no token in the vocabulary.
class UnknownByte : public Error {
 public:
  using Error::Error;
};

/// A byte-level BPE tokenizer, read from a Hugging Face tokenizer.json. It is not thread-safe.
class Tokenizer {
 public:
  using Sink = c10::function_ref<void(std::span<const Token>)>;

  /// Parses `json`. Throws Error, naming `file` and whatever part is not supported.
  Tokenizer(const std::string& file, std::string_view json);

  /// Encodes valid UTF-8. `sink` gets the tokens a word at a time, so the text may be of any
  /// length.
  void encode(std::string_view text, Sink sink);
  std::vector<Token> encode(std::string_view text);

  /// Returns a token's bytes, which need not be complete characters, or nothing for an unknown
  /// token.
  std::string_view decode(int64_t token) const;

  /// Returns one more than the highest token.
  int64_t size() const { return std::ssize(spellings_); }
  /// From now on `encode` leaves out the bytes that have no token, as the `tokenizers` library
  /// does, rather than throw Error.
  void drop_unknown_bytes() { drops_unknown_ = true; }

 private:
  friend class TokenizerReader;

  /// One pre-tokenization stage, which splits text before the merges are applied.
  struct Cut {
    std::optional<Pattern> pattern;
    bool finds_added = false;  ///< its matches are added tokens
    bool keeps_rest = true;    ///< what does not match is kept too
    bool adds_space = false;   ///< before text that has none
  };

  void cut(std::string_view text, size_t stage, Sink sink);
  void encode_word(std::string_view word, Sink sink);

  std::vector<Cut> cuts_;
  std::unordered_map<std::string, Token> added_;
  std::unordered_map<std::string, Token> whole_words_;  // taken without merging
  std::array<std::optional<Token>, 256> byte_tokens_;
  Merges merges_;
  std::vector<Token> prefix_;
  std::vector<Token> suffix_;
  std::vector<std::string> spellings_;
  std::unordered_map<std::string, std::vector<Token>> word_cache_;
  bool drops_unknown_ = false;
};

}  // namespace deepshard::data
