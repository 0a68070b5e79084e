#pragma once

#include <deepshard/common/api.h>

#include <filesystem>
#include <string>
#include <vector>

namespace deepshard {

/// The text of a ds_config.json, and overrides to apply to it.
class DEEPSHARD_API ConfigSource {
 public:
  /// Reads a file. Throws Error if it cannot be read.
  ConfigSource(const std::filesystem::path& file);  // NOLINT(google-explicit-constructor)
  ConfigSource(const std::string& file);            // NOLINT(google-explicit-constructor)
  ConfigSource(const char* file);                   // NOLINT(google-explicit-constructor)

  /// Takes the config from a string. Messages show `name` in place of a file name.
  static ConfigSource from_text(std::string json, std::string name = "config");

  /// Adds an override, "dotted.key=JSON". A value that is not JSON is taken as a string.
  ConfigSource& set(std::string assignment);

  const std::string& name() const { return name_; }
  const std::string& text() const { return text_; }
  const std::vector<std::string>& overrides() const { return overrides_; }

 private:
  ConfigSource() = default;

  std::string name_;
  std::string text_;
  std::vector<std::string> overrides_;
};

}  // namespace deepshard
