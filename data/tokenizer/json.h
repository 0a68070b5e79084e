#pragma once

#include <deepshard/config_schemas/parsing/document.h>

namespace deepshard::data {

/// Strict JSON of any size, nested at most config::kMaxDepth deep. Throws Error with the cause
/// alone.
config::Json parse_json(std::string_view text);

}  // namespace deepshard::data
