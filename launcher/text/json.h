#pragma once

#include <deepshard/config_schemas/document.h>

namespace deepshard::text {

/// Strict JSON of any size, nested at most config::kMaxDepth deep. Throws Error with the cause
/// alone.
config::Json parse_json(std::string_view text);

}  // namespace deepshard::text
