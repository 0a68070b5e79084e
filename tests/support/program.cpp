#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/program.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <utility>

namespace deepshard::testing {

bool has_mpi() { return !std::string_view(DEEPSHARD_MPIEXEC).empty(); }

RunningProgram::RunningProgram(const std::string& name, const std::vector<std::string>& arguments,
                               int ranks, const Surroundings& surroundings)
    : count_(ranks) {
  std::vector<std::string> words;
  if (ranks > 1) words = {DEEPSHARD_MPIEXEC, "-n", std::to_string(ranks)};
  words.push_back(std::filesystem::path(DEEPSHARD_PROGRAM_DIR) / name);
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  const std::string out = scratch_.write("out", "");
  const std::string error = scratch_.write("error", "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, error.c_str(), O_WRONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (!surroundings.directory.empty())
    posix_spawn_file_actions_addchdir_np(&actions, surroundings.directory.c_str());
  if (!surroundings.terminal.empty()) {
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
      posix_spawn_file_actions_addopen(&actions, stream, surroundings.terminal.c_str(), O_RDWR, 0);
  }
  const int refused = posix_spawn(&id_, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (refused != 0) throw std::runtime_error("cannot run " + words[0]);
}

RunningProgram::~RunningProgram() {
  if (id_ == 0) return;
  for (const int rank : ranks()) kill(rank, SIGKILL);
  waitpid(id_, nullptr, 0);
}

bool RunningProgram::await_output(const std::string& part) const {
  while (true) {
    siginfo_t ended{};
    waitid(P_PID, id_, &ended, WEXITED | WNOHANG | WNOWAIT);
    if (read_file(scratch_ / "out").find(part) != std::string::npos) return true;
    if (ended.si_pid != 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

std::vector<int> RunningProgram::ranks() const {
  if (count_ == 1) return {id_};
  std::vector<int> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    std::string status;
    std::getline(std::ifstream(entry.path() / "stat"), status);
    const size_t name_end = status.rfind(") ");
    if (name_end != std::string::npos && std::stoi(status.substr(name_end + 4)) == id_)
      children.push_back(std::stoi(status));
  }
  const auto rank_of = [](int process) {
    std::ifstream variables("/proc/" + std::to_string(process) + "/environ");
    for (std::string variable; std::getline(variables, variable, '\0');) {
      if (variable.starts_with("PMIX_RANK="))
        return std::stoi(variable.substr(variable.find('=') + 1));
    }
    return 0;
  };
  std::ranges::sort(children, {}, rank_of);
  return children;
}

Outcome RunningProgram::wait() {
  int status = 0;
  waitpid(std::exchange(id_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(scratch_ / "out"),
          read_file(scratch_ / "error")};
}

}  // namespace deepshard::testing
