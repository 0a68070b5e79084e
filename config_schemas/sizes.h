#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace deepshard::config {

/// The bytes of "6GB", "1.5 GiB" or "4096". A GB is 1000^3 bytes, and a GiB 1024^3.
std::optional<double> parse_size(std::string_view text);

/// Such as "1.5 GiB".
std::string in_binary_units(double bytes);

}  // namespace deepshard::config
