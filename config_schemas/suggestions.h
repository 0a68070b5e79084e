#pragma once

#include <string>
#include <string_view>

namespace deepshard::config {

/// Counts the insertions, removals, replacements and swaps of neighbours that turn `a` into `b`.
size_t edit_distance(std::string_view a, std::string_view b);

/// Returns a hint for a dotted key that is not in the table: "; did you mean ...?", "; this belongs
/// in ...", or an empty string.
std::string hint_for_unknown(std::string_view path);

/// Returns whether a value looks like ${NAME}, {{name}}, <name>, %NAME% or CONFIG_NAME.
bool is_placeholder(std::string_view text);

}  // namespace deepshard::config
