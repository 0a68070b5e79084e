#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace deepshard::config {

/// Parses a size such as "6GB", "1.5 GiB" or "4096" into bytes. A GB is 1000^3 bytes, and a GiB
/// 1024^3.
std::optional<double> parse_size(std::string_view text);

/// Formats a size, for example as "1.5 GiB".
std::string in_binary_units(double bytes);

}  // namespace deepshard::config
