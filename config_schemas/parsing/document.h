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

/// Some characters of a document's text.
struct Span {
  size_t offset = 0;  ///< in bytes, as is the length
  size_t length = 0;
  int64_t line = 0;
  int64_t column = 0;
};

struct Place {
  Span name;
  Span value;
};

/// An object, with the place of each key.
struct Document {
  std::string text;
  Json root = Json::object();
  std::map<std::string, Place, std::less<>> places;  ///< by dotted key
  std::vector<Finding> faults;
  std::vector<Finding> liberties;  ///< what was understood here, but would not be by DeepSpeed
  bool complete = true;            ///< false if a fault stopped the reading
  bool plain_json = true;

  /// Gives a finding its line, column and excerpt.
  Finding locate(Finding finding, const Span& span) const;
};

/// Reads a file, a pipe, or for "-" standard input, stopping just past kMaxBytes. Throws Error.
std::string read_text(const std::filesystem::path& file);

/// JSON as people write it; docs/reference/config.md lists what that allows.
Document parse_document(std::string_view bytes, size_t most_keys = 100'000);

/// Reads and parses a file. Throws Error at its first fault.
Json read_object(const std::filesystem::path& file);

/// Applies "dotted.key=JSON", creating missing blocks.
void apply_override(Document& document, std::string_view assignment);

/// Null if absent.
const Json& lookup(const Json& root, std::string_view dotted);
void store(Json& root, std::string_view dotted, Json value);

/// A value as JSON, shortened to fit in a message.
std::string show(const Json& value);

}  // namespace deepshard::config
