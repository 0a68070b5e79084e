#pragma once

#include <deepshard/data/tokenizer/tokenizer.h>

#include <filesystem>

namespace deepshard::data {

/// How text becomes tokens.
struct Encoding {
  Tokenizer* tokenizer;                   ///< null if tokens are bytes
  std::optional<std::string> text_field;  ///< for JSON Lines; otherwise the file is one text
  std::optional<Token> separator;         ///< after each line's text
  int width;                              ///< of a token, in bytes
};

/// Streams a file's tokens into a new file: a .npy, or else a bare .bin. It is whole or absent.
/// Returns their count. Throws Error, naming the line or the offset of a fault.
int64_t encode_file(const std::string& file, const Encoding& how,
                    const std::filesystem::path& output);

}  // namespace deepshard::data
