#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace deepshard::testing {

/// The bytes of a safetensors file with any header, valid or not.
inline std::string safetensors_bytes(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(header)
      .append(data);
}

}  // namespace deepshard::testing
