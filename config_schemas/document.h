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

/// A JSON object, with the line of each key.
struct Document {
  Json root = Json::object();
  std::map<std::string, int64_t, std::less<>> lines;  ///< by dotted key
  std::vector<Finding> faults;                        ///< if any, `root` is not to be trusted
};

/// Reads a file or pipe, stopping just past kMaxBytes. Throws Error.
std::string read_text(const std::filesystem::path& file);

/// JSON, with comments and a byte-order mark allowed. Duplicate keys are faults.
Document parse_document(std::string_view text);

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
