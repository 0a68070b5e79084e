#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/bootstrap/mpi.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/ranks.h>
#include <deepshard/launcher/train/stop_request.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>

namespace deepshard::launcher {
namespace {

constexpr const char* kStartedRank = "DEEPSHARD_STARTED_RANK";

std::atomic<pid_t> mpirun_process;
std::atomic<bool> next_signal_saves;

/// On Ctrl-C or SIGTERM, mpirun kills its ranks before they can save. It does pass on SIGUSR1.
void pass_on_signal(int number) {
  const int saved_errno = errno;
  if (number == SIGTSTP || number == SIGCONT) {
    kill(mpirun_process, number);
    if (number == SIGTSTP) raise(SIGSTOP);
  } else if (next_signal_saves.exchange(false)) {
    kill(mpirun_process, SIGUSR1);
    constexpr std::string_view kMessage =
        "\ndeepshard: saving after this step; a second Ctrl-C ends the run unsaved\n";
    std::ignore = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  } else if (number == SIGINT || number == SIGTERM) {
    kill(mpirun_process, SIGTERM);
  }
  errno = saved_errno;
}

/// Sets the defaults as environment variables, which Open MPI 4 and 5 read and other MPIs ignore.
/// Variables that the user has set take precedence.
void set_mpirun_defaults() {
  for (const auto& [name, value] :
       {// Each rank takes its share of all cores.
        std::pair{"OMPI_MCA_hwloc_base_binding_policy", "none"},
        {"PRTE_MCA_hwloc_default_binding_policy", "none"},
        {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
        {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
        // On one host, the network's components would only print errors.
        {"OMPI_MCA_pml", "ob1"},
        {"OMPI_MCA_btl", "^tcp,openib,uct,ofi"},
        {"OMPI_MCA_orte_execute_quiet", "1"},
        {"PRTE_MCA_prte_execute_quiet", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
        {kStartedRank, "1"}})
    setenv(name, value, /*replace=*/0);
}

}  // namespace

bool is_started_rank() { return std::getenv(kStartedRank) != nullptr; }

bool should_start_ranks(int64_t ranks) {
  if (ranks == 0 || is_started_rank()) return false;
  if (const auto launch = comm::detect_launch(); launch && launch->size > 1)
    fail(
        "--ranks starts mpirun itself, but {} processes have been launched already; drop one of "
        "the two",
        launch->size);
  return ranks > 1;
}

int start_ranks(int64_t ranks, char** argv, bool save_on_signal) {
  if (comm::mpi_version().empty())
    fail("this build has no MPI; drop --ranks, or install MPI and build with -DDEEPSHARD_MPI=ON");
  // An installed copy may have moved to a machine that has its MPI elsewhere.
  const std::string built_with = comm::mpirun_path();
  std::string mpirun = access(built_with.c_str(), X_OK) == 0 ? built_with : "mpirun";
  std::string count_flag = "-n";
  std::string count = std::to_string(ranks);
  std::string executable = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<char*> words{mpirun.data(), count_flag.data(), count.data(), executable.data()};
  for (char** word = argv + 1; *word != nullptr; ++word) words.push_back(*word);
  words.push_back(nullptr);
  set_mpirun_defaults();

  const pid_t child = fork();
  if (child < 0) fail("cannot start mpirun: {}", std::generic_category().message(errno));
  if (child == 0) {
    setsid();  // so that the terminal's signals do not reach mpirun
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    execvp(words[0], words.data());
    std::perror("deepshard: error: --ranks needs mpirun on PATH");
    _exit(1);
  }
  mpirun_process = child;
  next_signal_saves = save_on_signal;
  std::signal(SIGPIPE, SIG_IGN);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGTSTP, SIGCONT})
    std::signal(number, pass_on_signal);
  if (ends_on_hangup()) std::signal(SIGHUP, save_on_signal ? pass_on_signal : SIG_DFL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace deepshard::launcher
