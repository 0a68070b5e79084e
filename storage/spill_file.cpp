#include <deepshard/config_schemas/fail.h>
#include <deepshard/storage/spill_file.h>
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

/// Passing `ulimit -f` then fails the write, rather than ending the process.
void block_size_signal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

SpillFile::SpillFile(const std::filesystem::path& folder, const std::string& setting)
    : place_(fmt::format("{} ({})", folder.string(), setting)) {
  std::error_code fault;
  std::filesystem::create_directories(folder, fault);
  file_ = open_nameless(folder);
  if (file_ < 0) {
    fail("cannot create a file in {}: {}; name a folder that can be written to", place_,
         fault ? fault.message() : std::generic_category().message(errno));
  }
  worker_.post(block_size_signal);
}

SpillFile::~SpillFile() {
  worker_.wait_until_idle();
  close(file_);
}

std::shared_future<void> SpillFile::write(int64_t offset, std::span<std::byte> bytes) {
  return post(true, offset, bytes);
}

std::shared_future<void> SpillFile::read(int64_t offset, std::span<std::byte> bytes) {
  return post(false, offset, bytes);
}

bool SpillFile::is_in_memory() const {
  struct statfs info{};
  return fstatfs(file_, &info) == 0 && (info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC);
}

std::shared_future<void> SpillFile::post(bool writing, int64_t offset, std::span<std::byte> bytes) {
  const auto task =
      std::make_shared<std::packaged_task<void()>>([=, this] { transfer(writing, offset, bytes); });
  std::shared_future<void> done = task->get_future();
  worker_.post([task] { (*task)(); });
  return done;
}

void SpillFile::transfer(bool writing, int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t moved = writing ? pwrite(file_, bytes.data(), bytes.size(), offset)
                                  : pread(file_, bytes.data(), bytes.size(), offset);
    const int cause = moved == 0 ? EIO : errno;
    if (moved > 0) {
      bytes = bytes.subspan(moved);
      offset += moved;
    } else if (cause == ENOSPC || cause == EDQUOT || cause == EFBIG) {
      fail("the disk of {} is full after {} bytes: {}; free some space, or name another folder",
           place_, offset, std::generic_category().message(cause));
    } else if (cause != EINTR) {
      fail("cannot {} the scratch file in {}: {}", writing ? "write" : "read", place_,
           std::generic_category().message(cause));
    }
  }
}

}  // namespace deepshard::storage
