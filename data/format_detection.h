#pragma once

#include <string>
#include <string_view>

// These checks detect files that a model would train on without complaint, but without learning the
// text inside. Their errors say what to do instead.
namespace deepshard::data {

/// Throws Error for archives, compressed data, binary tables, PDFs and Git LFS pointers.
void refuse_containers(const std::string& name, std::string_view bytes);

/// Throws Error for tables such as CSV, for safetensors, and for JSON Lines under another name.
void refuse_records(const std::string& name, std::string_view bytes);

/// Throws Error for UTF-16 and UTF-32 text.
void refuse_wide_text(const std::string& name, std::string_view bytes);

}  // namespace deepshard::data
