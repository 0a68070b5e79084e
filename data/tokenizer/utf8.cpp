#include <deepshard/data/tokenizer/utf8.h>

#include <array>
#include <cstdint>

namespace deepshard::data {

size_t valid_utf8_length(std::string_view bytes) {
  constexpr std::array<uint32_t, 5> kLowest{0, 0, 0x80, 0x800, 0x10000};  // by length
  size_t at = 0;
  while (at < bytes.size()) {
    const auto lead = static_cast<uint8_t>(bytes[at]);
    const size_t length = lead < 0x80   ? 1
                          : lead < 0xC0 ? 0
                          : lead < 0xE0 ? 2
                          : lead < 0xF0 ? 3
                          : lead < 0xF8 ? 4
                                        : 0;
    if (length == 0 || at + length > bytes.size()) break;
    uint32_t code = lead & (0xFFU >> (length + 1));
    for (size_t i = 1; i < length; ++i) {
      const auto next = static_cast<uint8_t>(bytes[at + i]);
      if ((next & 0xC0) != 0x80) return at;
      code = code << 6 | (next & 0x3FU);
    }
    if (code < kLowest[length] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) break;
    at += length;
  }
  return at;
}

}  // namespace deepshard::data
