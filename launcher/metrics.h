#pragma once

#include <deepshard/engine/engine.h>

#include <fstream>
#include <optional>
#include <string>

namespace deepshard::launcher {

/// One JSON line per update, flushed at once. Values that are not finite are written as null.
class MetricsFile {
 public:
  /// Replaces the file; if the run `resumes`, its lines are first added to PATH.earlier. Throws
  /// Error, as does `write`, if it cannot.
  MetricsFile(std::string path, bool resumes);

  void write(const Update& update, double seconds, std::optional<double> eval_loss,
             std::optional<int64_t> gpu_bytes);

 private:
  void require_written() const;

  std::string path_;
  std::ofstream file_;
};

}  // namespace deepshard::launcher
