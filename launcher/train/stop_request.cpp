#include <deepshard/launcher/train/stop_request.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace deepshard::launcher {
namespace {

std::atomic<bool> asked_to_stop;

}  // namespace

void listen_for_stop_requests() {
  // Ctrl-C also ends a `tee` that reads this process's output, which must not prevent the
  // checkpoint.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // the write then fails with a message
  for (const int number : {SIGTERM, SIGUSR1, SIGINT, SIGHUP}) {
    if (number == SIGHUP && !ends_on_hangup()) continue;
    struct sigaction action{};
    action.sa_handler = [](int) { asked_to_stop = true; };
    action.sa_flags = SA_RESTART | (number == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    sigaction(number, &action, nullptr);
  }
}

bool ends_on_hangup() {
  struct sigaction action{};
  sigaction(SIGHUP, nullptr, &action);
  // UCX, which MPI may load, replaces nohup's SIG_IGN with a handler. In that case, look at the
  // output, which nohup never leaves on a terminal.
  return action.sa_handler == SIG_DFL ||
         (action.sa_handler != SIG_IGN &&
          (isatty(STDOUT_FILENO) != 0 || isatty(STDERR_FILENO) != 0));
}

bool is_asked_to_stop() { return asked_to_stop; }

}  // namespace deepshard::launcher
