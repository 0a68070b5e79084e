#pragma once

#include <string>
#include <string_view>

namespace deepshard::config {

/// Letters inserted, removed, replaced, or swapped with a neighbour.
size_t edit_distance(std::string_view a, std::string_view b);

/// "; did you mean ...?" or "; this belongs in ...", for a dotted key that is not in the table. It
/// may be empty.
std::string hint_for_unknown(std::string_view path);

/// Whether a value looks like ${NAME}, {{name}}, <name>, %NAME% or CONFIG_NAME.
bool is_placeholder(std::string_view text);

}  // namespace deepshard::config
