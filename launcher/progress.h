#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace deepshard::launcher {

enum class ProgressStyle { automatic, bar, lines, silent };

/// Reports training progress on stdout: as one redrawn line on a terminal, and as plain lines
/// elsewhere.
class Progress {
 public:
  explicit Progress(ProgressStyle style);
  ~Progress() { end_bar(); }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  /// Prints a line that the bar does not overwrite.
  void print(const std::string& line);
  void print_from_any_rank(const std::string& line);
  /// Sets the number of the run's last step.
  void count_to(int64_t steps) { steps_ = steps; }

  /// Sets the unit of the throughput, which is "tokens" by default.
  void count_in(std::string unit) { unit_ = std::move(unit); }
  /// Sets the number of epochs that the run's last step reaches.
  void count_epochs_to(double epochs) { epochs_ = epochs; }

  struct Step {
    int64_t number;
    double loss;
    int64_t tokens;
    double seconds;
    std::optional<double> epoch;       ///< the epochs done, if the run counts them
    std::optional<int64_t> gpu_bytes;  ///< without it, the process's resident memory is shown
  };
  /// Reports a finished step.
  void advance(const Step& step);
  /// Reports how far a task other than training has come, from 0 to 1.
  void show_task(const std::string& task, double fraction);

  void end_bar();

 private:
  /// Returns whether enough time has passed for another report, or it is `needed`.
  bool is_due(bool needed);
  void draw_bar(int width, double fraction, const std::string& text);

  ProgressStyle style_;
  int64_t steps_ = 1;
  std::string unit_ = "tokens";
  int64_t seen_ = 0;
  double epochs_ = 0;
  double step_seconds_ = 0;
  double step_tokens_ = 0;
  bool bar_showing_ = false;
  std::chrono::steady_clock::time_point shown_;
};

}  // namespace deepshard::launcher
