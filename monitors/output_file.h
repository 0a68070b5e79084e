#pragma once

#include <filesystem>
#include <fstream>
#include <string_view>

namespace deepshard::monitors {

/// A monitor's output, which others can read while it grows. Throws Error, naming it and the cause.
class OutputFile {
 public:
  /// Makes its folder too.
  OutputFile(std::filesystem::path path, std::ios::openmode mode);

  /// The next write replaces `trailer`.
  void write(std::string_view bytes, std::string_view trailer = {});

 private:
  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace deepshard::monitors
