#pragma once

#include <filesystem>
#include <fstream>
#include <string_view>

namespace deepshard::monitors {

/// A monitor's output file, which others can read while it grows. A failure throws an Error that
/// names the file and the cause.
class OutputFile {
 public:
  /// Opens the file, and creates its folder if necessary.
  OutputFile(std::filesystem::path path, std::ios::openmode mode);

  /// Writes `bytes` and then `trailer`, which the next write overwrites.
  void write(std::string_view bytes, std::string_view trailer = {});

 private:
  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace deepshard::monitors
