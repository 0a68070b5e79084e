#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/text.h>
#include <deepshard/launcher/prepare/python_process.h>
#include <deepshard/launcher/train/stop_request.h>
#include <deepshard/storage/durable.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace deepshard::launcher {
namespace {

constexpr int kCannotStart = 127;

std::filesystem::path shared_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
         "share/deepshard";
}

std::string python_program() {
  if (const char* given = std::getenv("DEEPSHARD_PYTHON"); given != nullptr && *given != 0)
    return given;
  const std::filesystem::path own = shared_folder() / "python/bin/python";
  return std::filesystem::exists(own) ? own.string() : "python3";
}

[[noreturn]] void explain_installation(std::string_view purpose, const std::string& fault) {
  fail(
      "{} needs Python with Hugging Face's libraries, but {}. Install them with\n"
      "  python3 -m venv ~/deepshard-python && ~/deepshard-python/bin/pip install -r '{}'\n"
      "and set DEEPSHARD_PYTHON=~/deepshard-python/bin/python. In a checkout, ./run build does "
      "that",
      purpose, fault, (shared_folder() / "prepare/requirements.txt").string());
}

std::string last_system_error() { return std::generic_category().message(errno); }

}  // namespace

PythonProcess::~PythonProcess() {
  if (socket_ >= 0) close(socket_);
  if (child_ > 0) {
    if (is_busy_) kill(child_, SIGINT);  // on which it removes what it has half written
    TEMP_FAILURE_RETRY(waitpid(child_, nullptr, 0));
  }
  if (std::error_code ignored; !staged_.empty()) std::filesystem::remove_all(staged_, ignored);
}

void PythonProcess::start() {
  // Running the folder, unlike -m, keeps the working directory's files from being imported.
  std::array<std::string, 3> words{python_program(), "-B", shared_folder() / "prepare"};
  const std::array<char*, 4> argv{words[0].data(), words[1].data(), words[2].data(), nullptr};
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail("cannot start Python: {}", last_system_error());
  socket_ = ends[0];
  // mpirun may have bound this rank to one core. The other ranks only wait, so Python gets theirs
  // too.
  cpu_set_t cores;
  const bool has_cores =
      comm::detect_launch() && sched_getaffinity(getppid(), sizeof cores, &cores) == 0;
  child_ = fork();
  if (child_ == 0) {
    if (has_cores) sched_setaffinity(0, sizeof cores, &cores);
    std::signal(SIGINT, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGINT);
    dup2(ends[1], STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    execvp(argv[0], argv.data());
    _exit(kCannotStart);
  }
  close(ends[1]);
  if (child_ < 0) fail("cannot start Python: {}", last_system_error());
}

std::optional<std::string> PythonProcess::read_line() {
  size_t end = 0;
  while ((end = received_.find('\n')) == std::string::npos) {
    pollfd waiting{socket_, POLLIN, 0};
    const bool is_ready = poll(&waiting, 1, 100) > 0;
    if (is_asked_to_stop()) fail("stopped on request, before training began");
    if (!is_ready) continue;
    std::array<char, 4096> buffer{};
    const ssize_t count = TEMP_FAILURE_RETRY(read(socket_, buffer.data(), buffer.size()));
    if (count <= 0) return std::nullopt;
    received_.append(buffer.data(), count);
  }
  std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  return line;
}

config::Json PythonProcess::call(const config::Json& request, std::string_view purpose) {
  if (child_ == 0) start();
  is_busy_ = true;
  const std::string text =
      request.dump(-1, ' ', false, config::Json::error_handler_t::replace) + "\n";
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t count = TEMP_FAILURE_RETRY(send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL));
    if (count < 0) break;  // it has ended, which is reported below
    rest.remove_prefix(count);
  }
  while (const std::optional<std::string> line = read_line()) {
    const config::Json message = config::Json::parse(*line);
    if (message.contains("progress")) {
      progress_.show_task(message["progress"], message["fraction"]);
      continue;
    }
    is_busy_ = false;
    progress_.end_bar();
    if (message.contains("missing"))
      explain_installation(purpose, fmt::format("{} says: {}", python_program(),
                                                printable(message["missing"].get<std::string>())));
    if (message.contains("error")) throw Error(printable(message["error"].get<std::string>()));
    return message.at("result");
  }
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(std::exchange(child_, -1), &status, 0));
  if (WIFSIGNALED(status)) fail("{}: Python was ended by signal {}", purpose, WTERMSIG(status));
  explain_installation(
      purpose, WEXITSTATUS(status) == kCannotStart
                   ? python_program() + " cannot be started"
                   : fmt::format("{} ended with status {}", python_program(), WEXITSTATUS(status)));
}

std::filesystem::path PythonProcess::stage(const data::TokenizerFiles& files,
                                           const config::Json& model) {
  if (!staged_.empty()) std::filesystem::remove_all(staged_);
  std::string name = std::filesystem::temp_directory_path() / "deepshard-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    fail("cannot create {}: {}; set TMPDIR", name, last_system_error());
  staged_ = name;
  storage::write_file(staged_ / "config.json", model.dump());
  for (const auto& [file, bytes] : files.contents) storage::write_file(staged_ / file, bytes);
  return staged_;
}

}  // namespace deepshard::launcher
