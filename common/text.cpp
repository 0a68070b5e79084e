#include <deepshard/common/text.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <cctype>

namespace deepshard {
namespace {

/// A RapidJSON output stream that appends to a string.
struct StringOutput {
  using Ch = char;
  void Put(char byte) { text += byte; }
  std::string& text;
};

}  // namespace

std::optional<DecodedText> decode_text(std::string_view bytes) {
  rapidjson::MemoryStream raw(bytes.data(), bytes.size());
  // The library needs two ASCII characters, but a comment may have only its first.
  const size_t zero = bytes.substr(0, 2).find('\0');
  const auto otherwise = zero == 0   ? rapidjson::kUTF16BE
                         : zero == 1 ? rapidjson::kUTF16LE
                                     : rapidjson::kUTF8;
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> units(raw, otherwise);
  if (units.GetType() == rapidjson::kUTF8)
    return bytes.find('\0') == std::string_view::npos
               ? std::optional(DecodedText{std::string(bytes), {}})
               : std::nullopt;

  const size_t width = units.GetType() < rapidjson::kUTF32LE ? 2 : 4;
  DecodedText decoded{{}, width == 2 ? "UTF-16" : "UTF-32"};
  StringOutput out{decoded.text};
  size_t length = units.HasBOM() ? width : 0;
  for (unsigned code = 0; length < bytes.size(); length += code > 0xFFFF ? 4 : width) {
    if (!rapidjson::AutoUTF<unsigned>::Decode(units, &code) || code == 0) return std::nullopt;
    rapidjson::UTF8<>::Encode(out, code);
  }
  const bool is_valid =
      length == bytes.size() && valid_utf8_length(decoded.text) == decoded.text.size();
  return is_valid ? std::optional(decoded) : std::nullopt;
}

void append_utf8(std::string& text, char32_t code) {
  StringOutput out{text};
  rapidjson::UTF8<>::Encode(out, code);
}

size_t utf8_length(std::string_view text) {
  rapidjson::MemoryStream bytes(text.data(), text.size());
  unsigned code = 0;
  return rapidjson::UTF8<>::Decode(bytes, &code) ? bytes.Tell() : 0;
}

size_t valid_utf8_length(std::string_view bytes) {
  size_t valid = 0;
  while (const size_t length = utf8_length(bytes.substr(valid))) valid += length;
  return valid;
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

}  // namespace deepshard
