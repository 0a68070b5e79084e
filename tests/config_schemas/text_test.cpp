#include <deepshard/common/text.h>
#include <gtest/gtest.h>

#include <random>

namespace deepshard {
namespace {

std::string as_units(const std::u32string& codes, int width, bool big_endian) {
  std::string bytes;
  const auto put = [&](char32_t unit) {
    for (int i = 0; i < width; ++i)
      bytes += static_cast<char>(unit >> 8 * (big_endian ? width - 1 - i : i));
  };
  for (const char32_t code : codes) {
    if (width == 2 && code > 0xFFFF) {
      put(0xD800 + ((code - 0x10000) >> 10));
      put(0xDC00 + (code & 0x3FF));
    } else {
      put(code);
    }
  }
  return bytes;
}

TEST(Text, RandomCharactersSurviveEveryEncoding) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::u32string codes = U"#";
    std::string utf8 = "#";
    for (int i = 0; i <= trial % 9; ++i) {
      const char32_t code = 1 + random() % (0x10FFFF >> random() % 14);
      if (code >= 0xD800 && code < 0xE000) continue;
      codes += code;
      append_utf8(utf8, code);
    }
    EXPECT_EQ(valid_utf8_length(utf8 + "\xFF.."), utf8.size());
    const std::u32string marked = (trial % 2 == 0 ? U"\uFEFF" : U"") + codes;
    for (const int width : {2, 4}) {
      for (const bool big_endian : {false, true}) {
        const std::string bytes = as_units(marked, width, big_endian);
        EXPECT_EQ(decode_text(bytes).value_or(DecodedText{}).text, utf8);
        EXPECT_FALSE(decode_text(bytes + "x"));
      }
    }
  }
}

}  // namespace
}  // namespace deepshard
