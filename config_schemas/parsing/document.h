#pragma once

#include <deepshard/config_schemas/findings.h>

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::config {

using Json = nlohmann::json;

inline constexpr size_t kMaxBytes = size_t{16} << 20;
inline constexpr size_t kMaxDepth = 64;

inline constexpr size_t kMaxFindings = 1000;

/// A range of characters in a document's text.
struct Span {
  size_t offset = 0;  ///< in bytes, as is the length
  size_t length = 0;
  int64_t line = 0;
  int64_t column = 0;
};

/// The positions of a key's name and value in the text.
struct Place {
  Span name;
  Span value;
};

/// A parsed JSON object, with the position of each key in the text.
struct Document {
  std::string text;
  Json root = Json::object();
  std::map<std::string, Place, std::less<>> places;  ///< by dotted key
  std::vector<Finding> faults;
  std::vector<Finding> incompatibilities;  ///< syntax that DeepSpeed would refuse or misread
  bool complete = true;                    ///< false if a fault stopped the reading
  bool plain_json = true;

  /// Gives a finding its line, column and excerpt.
  Finding locate(Finding finding, const Span& span) const;
};

/// Reads a file, a pipe, or for "-" standard input, stopping just past kMaxBytes. Throws Error.
std::string read_text(const std::filesystem::path& file);

/// Parses JSON leniently. docs/reference/config.md lists the extensions that it accepts.
Document parse_document(std::string_view bytes, size_t most_keys = 100'000);

/// Reads and parses a file. Throws Error at its first fault.
Json read_object(const std::filesystem::path& file);

/// Applies "dotted.key=JSON", creating missing blocks.
void apply_override(Document& document, std::string_view assignment);

/// Returns the value at a dotted key, or null if it is absent.
const Json& lookup(const Json& root, std::string_view dotted);
/// Sets the value at a dotted key, creating missing blocks.
void store(Json& root, std::string_view dotted, Json value);

/// Formats a value as JSON, shortened to fit in a message.
std::string show(const Json& value);

}  // namespace deepshard::config
