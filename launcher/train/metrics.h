#pragma once

#include <deepshard/engine/step_result.h>

#include <cstdio>
#include <memory>
#include <string>

namespace deepshard::launcher {

/// Writes one JSON line per optimizer step, and flushes it at once. Values that are not finite are
/// written as null.
class MetricsFile {
 public:
  /// Opens the file to continue after the line that starts with `resumed_line`. If that is empty or
  /// not found, the file starts over. If lines would be lost, the file is first copied to PATH.1,
  /// PATH.2 and so on. This and `write` throw Error if the file cannot be written, or if another
  /// run is writing it.
  MetricsFile(std::string path, const std::string& resumed_line);

  /// What a line has beside the engine's statistics.
  struct Extras {
    double seconds = 0;
    std::optional<double> epoch{};
    std::optional<int64_t> gpu_bytes{};
    std::optional<double> baseline_eval_loss{};
    std::optional<double> eval_loss{};
  };
  void write(const Update& stats, const Extras& extras);

  /// Returns the last line, which distinguishes this run's file from those of other runs.
  const std::string& last_line() const { return last_line_; }
  /// Returns the path of the backup copy, or an empty string if none was needed.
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
