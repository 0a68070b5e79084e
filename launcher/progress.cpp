#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/launcher/progress.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>

namespace deepshard::launcher {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";
// mpirun forwards only whole lines. The cursor goes up first, so it stays on the bar's line.
constexpr std::string_view kEndLineInPlace = "\033[A\n";

int64_t status_field(int64_t process, std::string_view name) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string word; status >> word;) {
    if (int64_t value = 0; word == name && status >> value) return value;
  }
  return 0;
}

std::string stdout_of(int64_t process) {
  std::error_code unreadable;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", process), unreadable);
}

/// mpirun always gives its ranks a pseudo-terminal, so this checks where mpirun's own output goes.
bool writes_to_terminal() {
  const char* kind = std::getenv("TERM");
  if (isatty(STDOUT_FILENO) == 0 || (kind != nullptr && std::string_view(kind) == "dumb"))
    return false;
  if (!comm::detect_launch()) return true;
  const std::string mine = stdout_of(getpid());
  for (int64_t process = getppid(); process > 0; process = status_field(process, "PPid:")) {
    const std::string theirs = stdout_of(process);
    if (theirs != mine) return theirs.starts_with("/dev/pts/") || theirs.starts_with("/dev/tty");
  }
  return true;
}

std::string clock_time(double seconds) {
  const auto total = static_cast<int64_t>(std::min(seconds, 1e12));
  if (total < 3600) return fmt::format("{}:{:02}", total / 60, total % 60);
  return fmt::format("{}:{:02}:{:02}", total / 3600, total / 60 % 60, total % 60);
}

void write(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

}  // namespace

Progress::Progress(ProgressStyle style) : style_(style) {
  if (style == ProgressStyle::automatic) {
    style_ = writes_to_terminal() ? ProgressStyle::bar : ProgressStyle::lines;
  }
}

void Progress::print(const std::string& line) {
  if (style_ != ProgressStyle::silent) print_from_any_rank(line);
}

void Progress::print_from_any_rank(const std::string& line) {
  write(fmt::format("{}{}\n", std::exchange(bar_showing_, false) ? kEraseLine : "", line));
}

void Progress::advance(const Step& step) {
  // The first step also warms up the allocator, and says little about the rest.
  const double weight = ++seen_ == 1 ? 1 : std::max(0.05, 1 / static_cast<double>(seen_ - 1));
  step_seconds_ += (step.seconds - step_seconds_) * weight;
  step_tokens_ += (static_cast<double>(step.tokens) - step_tokens_) * weight;
  if (!is_due(seen_ == 1 || step.number == steps_)) return;
  const std::string metrics =
      fmt::format("{}/{}{}  loss {:.4f}  {:.0f} {}/s  {} MiB  {} left", step.number, steps_,
                  step.epoch ? fmt::format("  epoch {:.2f}/{:.3g}", *step.epoch, epochs_) : "",
                  step.loss, step_tokens_ / step_seconds_, unit_,
                  step.gpu_bytes ? *step.gpu_bytes >> 20 : status_field(getpid(), "VmRSS:") / 1024,
                  clock_time(step_seconds_ * static_cast<double>(steps_ - step.number)));
  if (style_ == ProgressStyle::lines) return print("step " + metrics);
  draw_bar(step.epoch ? 4 : 12, static_cast<double>(step.number) / static_cast<double>(steps_),
           metrics);
}

void Progress::show_task(const std::string& task, double fraction) {
  if (!is_due(fraction == 0 || fraction == 1)) return;
  const std::string text = fmt::format("{}: {:.0f}%", task, 100 * fraction);
  if (style_ == ProgressStyle::lines) return print(text);
  draw_bar(12, fraction, text);
}

bool Progress::is_due(bool needed) {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::milliseconds pause(style_ == ProgressStyle::bar ? 100 : 2000);
  if (style_ == ProgressStyle::silent || (!needed && now - shown_ < pause)) return false;
  shown_ = now;
  return true;
}

void Progress::draw_bar(int width, double fraction, const std::string& text) {
  // A line that wraps could not be redrawn.
  const std::string line = fmt::format(
      "[{:<{}}] {}", std::string(static_cast<size_t>(width * fraction), '='), width, text);
  write(fmt::format("{}{:.79}{}", kEraseLine, line, comm::detect_launch() ? kEndLineInPlace : ""));
  bar_showing_ = true;
  if (fraction == 1) end_bar();
}

void Progress::end_bar() {
  if (std::exchange(bar_showing_, false)) write("\n");
}

}  // namespace deepshard::launcher
