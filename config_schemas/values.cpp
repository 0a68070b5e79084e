// Checks and converts the values of each type of key.
#include <deepshard/common/text.h>
#include <deepshard/config_schemas/keys.h>
#include <deepshard/config_schemas/sizes.h>
#include <deepshard/config_schemas/suggestions.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

namespace deepshard::config {
namespace {

constexpr double kLargestInteger = 1e18;  // leaves room in int64_t for a size in bytes

bool same_word(std::string_view a, std::string_view b) {
  return std::ranges::equal(
      a, b, [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

std::optional<size_t> index_among(const Json& value, const std::vector<std::string_view>& words) {
  if (!value.is_string()) return std::nullopt;
  for (size_t i = 0; i < words.size(); ++i) {
    if (same_word(words[i], trimmed(value.get_ref<const std::string&>()))) return i;
  }
  return std::nullopt;
}

std::optional<double> as_number(const Json& value, const Range& range) {
  double number = NAN;
  if (value.is_number()) {
    number = value.get<double>();
  } else if (value.is_string()) {
    const std::string text(trimmed(value.get_ref<const std::string&>()));
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, number).ptr != end) return std::nullopt;
  }
  const bool fits = std::isfinite(number) && number >= range.lowest &&
                    (range.below_highest ? number < range.highest : number <= range.highest);
  return fits ? std::optional(number) : std::nullopt;
}

std::optional<Json> as_boolean(const Json& value) {
  if (value.is_boolean()) return value;
  if (value == 1 || index_among(value, {"true", "yes", "on", "t", "y", "1"})) return Json(true);
  if (value == 0 || index_among(value, {"false", "no", "off", "f", "n", "0"})) return Json(false);
  return std::nullopt;
}

std::optional<Json> as_group(const Json& entry) {
  if (!entry.is_object() || !entry.contains("match")) return std::nullopt;
  Json group = Json::object();
  for (const auto& [name, value] : entry.items()) {
    if (name == "match") {
      const Json patterns = value.is_array() ? value : Json::array({value});
      const auto is_text = [](const Json& pattern) { return pattern.is_string(); };
      if (patterns.empty() || !std::all_of(patterns.begin(), patterns.end(), is_text)) {
        return std::nullopt;
      }
      group[name] = patterns;
    } else {
      const auto number = as_number(value, {});
      if (!number || (name != "lr_scale" && name != "weight_decay")) return std::nullopt;
      group[name] = *number;
    }
  }
  return group;
}

template <class Convert>
std::optional<Json> as_list(const Json& value, const Convert& convert) {
  if (!value.is_array()) return std::nullopt;
  Json list = Json::array();
  for (const Json& entry : value) {
    const auto converted = convert(entry);
    if (!converted) return std::nullopt;
    list.push_back(*converted);
  }
  return list;
}

std::string describe(const Range& range) {
  if (std::isinf(range.highest)) return fmt::format("from {}", range.lowest);
  return fmt::format("from {} to {}{}", range.lowest, range.below_highest ? "below " : "",
                     range.highest);
}

std::optional<Json> as_text(const Json& value) {
  const bool fits = value.is_string() && value == printable(value.get<std::string>());
  return fits ? std::optional(value) : std::nullopt;
}

bool is_path(const std::string& text) { return printable(text) == text && !is_placeholder(text); }

}  // namespace

std::optional<Json> coerce(const Key& key, const Json& value) {
  const auto in_range = [&](const Json& entry) { return as_number(entry, key.range); };
  const auto as_integer = [&](const Json& entry) -> std::optional<Json> {
    const auto n = in_range(entry);
    if (!n || *n != std::floor(*n) || *n > kLargestInteger) return std::nullopt;
    return Json(static_cast<int64_t>(*n));
  };
  switch (key.type) {
    case Type::block:
      if (value.is_object()) return value;
      break;
    case Type::boolean:
      return as_boolean(value);
    case Type::integer:
      return as_integer(value);
    case Type::size:
      if (!value.is_string()) return as_integer(value);
      if (const auto bytes = parse_size(std::string(trimmed(value.get<std::string>()))))
        return as_integer(*bytes);
      break;
    case Type::counts:
      return as_list(value, as_integer);
    case Type::number:
      if (const auto n = in_range(value)) return Json(*n);
      break;
    case Type::choice:
      if (const auto index = index_among(value, key.choices)) return Json(key.choices[*index]);
      break;
    case Type::betas:
      if (value.size() == 2) return as_list(value, in_range);
      break;
    case Type::folder:
      if (value.is_string() && is_path(value.get<std::string>())) return value;
      break;
    case Type::text:
      return as_text(value);
    case Type::names:
      return as_list(value.is_string() ? Json::array({value}) : value, as_text);
    case Type::groups:
      return as_list(value, as_group);
    case Type::any:
      return value;
  }
  return std::nullopt;
}

std::string allowed(const Key& key) {
  switch (key.type) {
    case Type::block:
      return "a block, {...}";
    case Type::boolean:
      return "true or false";
    case Type::integer:
      return "a whole number " + describe(key.range);
    case Type::size:
      return fmt::format(R"(a size from {} MB: bytes, or with a unit, as in "6GB" or "500 MiB")",
                         key.range.lowest / 1e6);
    case Type::number:
      return "a number " + describe(key.range);
    case Type::choice:
      return fmt::format("one of {}", fmt::join(key.choices, ", "));
    case Type::folder:
      return "a path, without control characters";
    case Type::text:
      return "text, without control characters";
    case Type::names:
      return "a list of names";
    case Type::counts:
      return "a list of whole numbers " + describe(key.range);
    case Type::betas:
      return "a list of two numbers " + describe(key.range);
    case Type::groups:
      return R"(a list of {"match": [patterns], "lr_scale": number, "weight_decay": number})";
    case Type::any:
      break;
  }
  return "anything";
}

}  // namespace deepshard::config
