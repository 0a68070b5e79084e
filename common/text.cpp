#include <deepshard/common/text.h>

#include <algorithm>
#include <cctype>

namespace deepshard::config {
namespace {

char32_t unit_at(std::string_view bytes, size_t at, size_t width, bool big_endian) {
  char32_t unit = 0;
  for (size_t i = 0; i < width; ++i)
    unit = unit << 8U | static_cast<unsigned char>(bytes[at + (big_endian ? i : width - 1 - i)]);
  return unit;
}

/// A config starts with a byte-order mark or with ASCII, which tells the width and the order.
std::optional<std::string> decode_wide(std::string_view bytes, size_t width, bool big_endian) {
  if (bytes.size() % width != 0) return std::nullopt;
  const char32_t first = unit_at(bytes, 0, width, big_endian);
  if (first != 0xFEFF && first > 0x7F) return std::nullopt;
  std::string text;
  for (size_t at = first == 0xFEFF ? width : 0; at < bytes.size(); at += width) {
    char32_t code = unit_at(bytes, at, width, big_endian);
    if (width == 2 && code >> 10U == 0x36 && at + 2 < bytes.size()) {
      const char32_t low = unit_at(bytes, at += 2, 2, big_endian);
      if (low >> 10U != 0x37) return std::nullopt;
      code = 0x10000 + ((code & 0x3FFU) << 10U) + (low & 0x3FFU);
    }
    if (code == 0 || code > 0x10FFFF || code >> 11U == 0x1B) return std::nullopt;
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::optional<Decoded> decode(std::string_view bytes) {
  if (bytes.find('\0') == std::string_view::npos) return Decoded{std::string(bytes), {}};
  for (const size_t width : {4, 2}) {
    for (const bool big_endian : {false, true}) {
      if (auto text = decode_wide(bytes, width, big_endian))
        return Decoded{std::move(*text), width == 2 ? "UTF-16" : "UTF-32"};
    }
  }
  return std::nullopt;
}

void append_utf8(std::string& text, char32_t code) {
  const unsigned extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((extra == 0 ? 0 : 0xFF80U >> extra) | code >> (6 * extra));
  for (unsigned i = extra; i-- > 0;) text += static_cast<char>(0x80U | (code >> (6 * i) & 0x3FU));
}

size_t utf8_length(std::string_view text) {
  const auto byte = [&](size_t i) -> unsigned {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
  };
  if (byte(0) < 0x80) return text.empty() ? 0 : 1;
  if (byte(0) < 0xC2 || byte(0) > 0xF4) return 0;
  const size_t length = byte(0) < 0xE0 ? 2 : byte(0) < 0xF0 ? 3 : 4;
  char32_t code = byte(0) & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    if (byte(i) >> 6U != 2) return 0;
    code = code << 6U | (byte(i) & 0x3FU);
  }
  const bool overlong = code < (length == 2 ? 0x80U : length == 3 ? 0x800U : 0x10000U);
  return overlong || code > 0x10FFFF || code >> 11U == 0x1B ? 0 : length;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t length = utf8_length(text);
    const auto first = static_cast<unsigned char>(text[0]);
    const bool control =
        first < ' ' || first == 0x7F ||
        (length == 2 && first == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0);
    shown += first == '\t' ? " " : length == 0 || control ? "?" : text.substr(0, length);
    text.remove_prefix(std::max<size_t>(1, length));
  }
  return shown;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

}  // namespace deepshard::config
