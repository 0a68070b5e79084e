#pragma once

#include <deepshard/config_schemas/parsing/document.h>

namespace deepshard::data {

/// Parses strict JSON of any size, nested at most config::kMaxDepth deep. An Error gives only the
/// cause, so the caller adds the file's name.
config::Json parse_json(std::string_view text);

}  // namespace deepshard::data
