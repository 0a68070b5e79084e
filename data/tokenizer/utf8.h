#pragma once

#include <string_view>

namespace deepshard::data {

/// The length of the longest start that is valid UTF-8.
size_t valid_utf8_length(std::string_view bytes);

inline std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

}  // namespace deepshard::data
