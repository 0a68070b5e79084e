#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace deepshard {

struct DecodedText {
  std::string text;           ///< UTF-8, unless the bytes were in some 8-bit code page
  std::string_view encoding;  ///< "UTF-16" or "UTF-32"; empty if the bytes were left as they are
};

/// Converts UTF-16 or UTF-32 text to UTF-8, if it has a byte-order mark or starts with ASCII.
/// Returns nothing if the bytes are not text.
std::optional<DecodedText> decode_text(std::string_view bytes);

void append_utf8(std::string& text, char32_t code);

/// Returns the length in bytes of the character that `text` starts with, or 0 if it is not valid
/// UTF-8.
size_t utf8_length(std::string_view text);
/// Returns the length of the longest prefix that is valid UTF-8.
size_t valid_utf8_length(std::string_view bytes);

inline std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

/// Replaces control characters and invalid bytes, which a terminal might obey, by '?'.
std::string printable(std::string_view text);

std::string lower_case(std::string_view text);

/// Returns `text` without its leading and trailing spaces and tabs.
std::string_view trimmed(std::string_view text);

}  // namespace deepshard
