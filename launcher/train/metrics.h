#pragma once

#include <deepshard/engine/step_result.h>

#include <cstdio>
#include <memory>
#include <string>

namespace deepshard::launcher {

/// One JSON line per update, flushed at once. Values that are not finite are written as null.
class MetricsFile {
 public:
  /// The file goes on after the line that starts with `resumed_line`, if that is not empty and is
  /// there, and else from its start. If that would lose lines, it is first copied to PATH.1, PATH.2
  /// or so. Throws Error, as does `write`, if it cannot be written or another run is writing it.
  MetricsFile(std::string path, const std::string& resumed_line);

  void write(const Update& update, double seconds, std::optional<double> eval_loss,
             std::optional<int64_t> gpu_bytes);

  /// It tells this run's file from others.
  const std::string& last_line() const { return last_line_; }
  /// Empty if none was needed.
  const std::string& copy() const { return copy_; }

 private:
  void cut_after(const std::string& line_start);
  [[noreturn]] void refuse() const;

  std::string path_;
  std::shared_ptr<std::FILE> file_;
  std::string last_line_;
  std::string copy_;
};

}  // namespace deepshard::launcher
