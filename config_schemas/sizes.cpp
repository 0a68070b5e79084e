#include <deepshard/common/text.h>
#include <deepshard/config_schemas/sizes.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace deepshard::config {

std::optional<double> parse_size(std::string_view text) {
  double number = 0;
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (fault != std::errc()) return std::nullopt;
  text.remove_prefix(end - text.data());
  if (text.size() > 1 && text.front() == ' ') text.remove_prefix(1);
  const std::string unit = lower_case(text);
  if (unit.empty() || unit == "b") return number;
  const size_t prefix = std::string_view("kmgt").find(unit.front());
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos || (rest != "b" && rest != "ib")) return std::nullopt;
  return std::round(number * std::pow(rest == "b" ? 1000 : 1024, prefix + 1));
}

std::string in_binary_units(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes,
                     unit == 0 || bytes >= 100 ? 0
                     : bytes >= 10             ? 1
                                               : 2,
                     kUnits[unit]);
}

}  // namespace deepshard::config
