#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/program.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

namespace deepshard::testing {

bool has_mpi() { return !std::string_view(DEEPSHARD_MPIEXEC).empty(); }

Outcome run_program(const std::string& name, const std::vector<std::string>& arguments, int ranks) {
  std::vector<std::string> words;
  if (ranks > 1) words = {DEEPSHARD_MPIEXEC, "-n", std::to_string(ranks)};
  words.push_back(DEEPSHARD_PROGRAM_DIR "/" + name);
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  const Scratch scratch;
  const std::string out = scratch.write("out", "");
  const std::string error = scratch.write("error", "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, error.c_str(), O_WRONLY, 0);
  pid_t child = 0;
  const int refused = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (refused != 0 || waitpid(child, &status, 0) != child)
    throw std::runtime_error("cannot run " + words[0]);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(out),
          read_file(error)};
}

}  // namespace deepshard::testing
