#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace deepshard::config {

struct Decoded {
  std::string text;           ///< UTF-8, unless the bytes were some 8-bit code page
  std::string_view encoding;  ///< empty for those two
};

/// Recognises UTF-16 and UTF-32, with or without a byte-order mark. Empty if the bytes are not
/// text.
std::optional<Decoded> decode(std::string_view bytes);

void append_utf8(std::string& text, char32_t code);

/// The length of the character that `text` starts with, or 0 if it is not valid UTF-8.
size_t utf8_length(std::string_view text);

/// Replaces control characters and invalid bytes, which a terminal might obey, by '?'.
std::string printable(std::string_view text);

std::string lower_case(std::string_view text);

/// Without the spaces and tabs around it.
std::string_view trimmed(std::string_view text);

}  // namespace deepshard::config
