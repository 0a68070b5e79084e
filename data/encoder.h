#pragma once

#include <deepshard/data/tokenizer/tokenizer.h>

#include <filesystem>

namespace deepshard::data {

/// Describes how text is turned into tokens.
struct Encoding {
  Tokenizer* tokenizer;                   ///< null if tokens are bytes
  std::optional<std::string> text_field;  ///< for JSON Lines; otherwise the file is one text
  std::optional<Token> separator;         ///< after each line's text
  int width;                              ///< bytes per token
  bool refuses_turns = false;             ///< beside a line's text
};

/// Streams a file's tokens into a new file: a .npy, or else a bare .bin. The output appears only
/// once it is complete. Returns the number of tokens. Throws Error, naming the line or the offset
/// of a fault.
int64_t encode_file(const std::string& file, const Encoding& how,
                    const std::filesystem::path& output);

}  // namespace deepshard::data
