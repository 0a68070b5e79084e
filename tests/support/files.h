#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace deepshard::testing {

using Json = nlohmann::json;

/// A file of the repository.
std::filesystem::path source_file(const std::filesystem::path& relative);

std::string read_file(const std::filesystem::path& file);
std::vector<Json> read_json_lines(const std::filesystem::path& file);

/// A temporary folder, removed with its contents at the end.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::string operator/(const std::string& name) const { return folder_ / name; }

  /// Creates missing folders, and returns the file's path.
  std::string write(const std::string& name, std::string_view bytes) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace deepshard::testing
