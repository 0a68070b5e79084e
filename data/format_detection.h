#pragma once

#include <string>
#include <string_view>

// Files that a model would train on without complaint, and learn nothing of the text inside. These
// throw Error, with what to do instead.
namespace deepshard::data {

/// Archives, compressed data, tables and pointers.
void refuse_containers(const std::string& name, std::string_view bytes);

/// CSV, and JSON Lines under another name.
void refuse_records(const std::string& name, std::string_view bytes);

/// UTF-16 and UTF-32.
void refuse_wide_text(const std::string& name, std::string_view bytes);

}  // namespace deepshard::data
