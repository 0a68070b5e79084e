#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/engine/saves/folder.h>
#include <deepshard/engine/saves/options.h>
#include <deepshard/launcher/run_folder.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <thread>

namespace deepshard::launcher {

RunFolder::RunFolder(const SaveArguments& arguments, const Group& world) {
  comm::fail_together(world, [&] {
    if (world.rank() == 0) open(arguments);
  });
  origin_ = comm::gather_text(world, origin_, "the save to resume").front();
  forks_ = comm::gather_numbers(world, std::array<int64_t, 1>{forks_ ? 1 : 0}, "the save to resume")
               .front() != 0;
}

RunFolder::~RunFolder() {
  if (lock_ >= 0) close(lock_);
}

void RunFolder::open(const SaveArguments& arguments) {
  const std::string output = arguments.output.value_or("");
  if (arguments.resume && !has_save(output)) {
    fail(
        "there is no save in {} to resume; check --output, or pass --resume-if-present to start "
        "afresh in that case",
        output);
  }
  if (arguments.output) {
    storage::make_folder(output);
    if (access(output.c_str(), W_OK | X_OK) != 0)
      fail("cannot write to {}: {}", output, std::generic_category().message(errno));
    lock(output);
    if (saves::list(output).empty()) saves::require_own(output, "");
  }
  const bool is_used = arguments.output && has_save(output);
  if (is_used && (arguments.resume || arguments.resume_if_present)) {
    origin_ = saves::find(output);
  } else if (arguments.resume_from) {
    origin_ = saves::find(*arguments.resume_from);
    std::error_code absent;
    forks_ = !std::filesystem::equivalent(std::filesystem::path(origin_) / "..", output, absent);
  }
  if (is_used && !arguments.overwrite && (origin_.empty() || forks_)) {
    fail(
        "{} already holds a run, up to {}; pass --resume to go on with it, name another --output, "
        "or pass --overwrite",
        output, saves::find(output).filename().string());
  }
}

/// A file system without locks goes unguarded.
void RunFolder::lock(const std::string& folder) {
  constexpr int kAttempts = 50;  // a job that was just killed may still be ending
  lock_ = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (flock(lock_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  fail("another run is using {}; stop it, or name another --output", folder);
}

}  // namespace deepshard::launcher
