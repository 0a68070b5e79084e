#pragma once

#include <cstdint>
#include <string_view>

namespace deepshard::storage {

/// Returns the CRC-32C of `bytes`. Pass the checksum of what came before to continue it.
uint32_t checksum(std::string_view bytes, uint32_t before = 0);

}  // namespace deepshard::storage
