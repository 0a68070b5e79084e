#include <deepshard/common/fail.h>
#include <deepshard/common/trace.h>
#include <deepshard/storage/offload/spill_file.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

namespace deepshard::storage {
namespace {

int open_nameless(const std::filesystem::path& folder) {
  const int file = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (file >= 0 || errno != EOPNOTSUPP) return file;
  std::string name = folder / "deepshard-XXXXXX";  // for file systems such as NFS
  const int named = mkostemp(name.data(), O_CLOEXEC);
  if (named >= 0) unlink(name.c_str());
  return named;
}

/// With SIGXFSZ blocked, a write beyond `ulimit -f` fails, rather than ending the process.
void block_size_signal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

SpillFile::SpillFile(const std::filesystem::path& folder, const std::string& setting)
    : place_(fmt::format("{} ({})", folder.string(), setting)) {
  file_ = open_nameless(folder);
  if (file_ < 0) {
    fail("cannot create a file in {}: {}; name a folder that exists and can be written to", place_,
         std::generic_category().message(errno));
  }
  worker_.post(block_size_signal);
}

SpillFile::~SpillFile() {
  worker_.wait_until_idle();
  close(file_);
}

std::shared_future<void> SpillFile::write(int64_t offset, std::span<std::byte> bytes) {
  return post([=, this] { transfer(true, offset, bytes); });
}

std::shared_future<void> SpillFile::read(int64_t offset, std::span<std::byte> bytes) {
  return post([=, this] { transfer(false, offset, bytes); });
}

bool SpillFile::is_in_memory() const {
  struct statfs info{};
  return fstatfs(file_, &info) == 0 &&
         (std::cmp_equal(info.f_type, TMPFS_MAGIC) || std::cmp_equal(info.f_type, RAMFS_MAGIC));
}

std::shared_future<void> SpillFile::post(std::function<void()> job) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(job));
  std::shared_future<void> done = task->get_future();
  worker_.post([task] { (*task)(); });
  return done;
}

void SpillFile::transfer(bool writing, int64_t offset, std::span<std::byte> bytes) const {
  const TraceSpan span(TraceEvent::Kind::copy, writing ? "to disk" : "from disk",
                       std::ssize(bytes));
  while (!bytes.empty()) {
    const ssize_t moved = writing ? pwrite(file_, bytes.data(), bytes.size(), offset)
                                  : pread(file_, bytes.data(), bytes.size(), offset);
    const int cause = moved == 0 ? EIO : errno;
    if (moved > 0) {
      bytes = bytes.subspan(moved);
      offset += moved;
    } else if (cause != EINTR) {
      refuse(writing ? "write" : "read", cause, offset);
    }
  }
}

void SpillFile::reserve(int64_t offset, int64_t bytes) {
  if (bytes == 0) return;
  post([=, this] {
    if (fallocate(file_, 0, offset, bytes) == 0) return;
    if (errno != EOPNOTSUPP || ftruncate(file_, offset + bytes) != 0)
      refuse("extend", errno, offset);
  }).get();
}

void SpillFile::refuse(std::string_view action, int cause, int64_t offset) const {
  const std::string why = std::generic_category().message(cause);
  if (cause == ENOSPC || cause == EDQUOT || cause == EFBIG) {
    fail("the disk of {} is full after {} bytes: {}; free some space, or name another folder",
         place_, offset, why);
  }
  fail("cannot {} the scratch file in {}: {}", action, place_, why);
}

}  // namespace deepshard::storage
