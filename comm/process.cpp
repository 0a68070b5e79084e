#include <deepshard/comm/process.h>
#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

namespace deepshard::comm {
namespace {

std::string first_line(const std::string& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

uint64_t this_pid_space() {
  std::error_code unknown;
  const std::string pid_namespace = std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
  const std::string boot = first_line("/proc/sys/kernel/random/boot_id");
  // Virtual machines that start from one snapshot share both of those.
  const std::string host = first_line("/proc/sys/kernel/hostname");
  return unknown || boot.empty() ? 0 : std::hash<std::string>()(boot + pid_namespace + host);
}

}  // namespace

Process Process::self() { return {this_pid_space(), getpid()}; }

Process::Health Process::health() const {
  static const uint64_t here = this_pid_space();
  if (pid_space == 0 || pid_space != here) return Health::unknown;
  if (kill(static_cast<pid_t>(id), 0) != 0 && errno == ESRCH) return Health::dead;
  const std::string status = first_line(fmt::format("/proc/{}/stat", id));
  const size_t name_end = status.rfind(") ");
  if (name_end == std::string::npos) return Health::unknown;
  const char state = status[name_end + 2];
  return state == 'Z' ? Health::dead : state == 'T' ? Health::stopped : Health::running;
}

}  // namespace deepshard::comm
