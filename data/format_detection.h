#pragma once

#include <deepshard/config_schemas/parsing/document.h>

#include <optional>
#include <string>
#include <string_view>

// These checks detect files that a model would train on without complaint, but without learning the
// text inside. Their errors say what to do instead.
namespace deepshard::data {

/// These two go by the file's ending.
bool is_compressed(const std::string& name);
bool is_table(const std::string& name);

/// Returns whether the first line is a JSON object with `text_field`. By default, that is a `text`
/// field, beside which there must be no conversation or prompt.
bool starts_with_text_record(std::string_view bytes, const std::optional<std::string>& text_field);
/// Returns whether a record has a conversation, a prompt or an answer.
bool has_turns(const config::Json& record);

/// Throws Error for archives, compressed data, binary tables, PDFs and Git LFS pointers.
void refuse_containers(const std::string& name, std::string_view bytes);

/// Throws Error for tables such as CSV, for safetensors, and for JSON Lines under another name.
void refuse_records(const std::string& name, std::string_view bytes);

/// Throws Error for UTF-16 and UTF-32 text.
void refuse_wide_text(const std::string& name, std::string_view bytes);

}  // namespace deepshard::data
