#include <deepshard/common/fail.h>
#include <deepshard/storage/folder_lock.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <functional>
#include <thread>

namespace deepshard::storage {
namespace {

bool succeeds_soon(const std::function<bool()>& attempt) {
  constexpr int kAttempts = 50;
  for (int i = 0; i < kAttempts; ++i) {
    if (attempt()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return false;
}

int open_directory(const std::filesystem::path& folder) {
  return open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

}  // namespace

bool try_to_lock(int file) {
  return succeeds_soon(
      [file] { return flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; });
}

FolderLock::FolderLock(const std::filesystem::path& folder)
    : folder_(std::filesystem::canonical(folder)), directory_(open_directory(folder_)) {
  if (try_to_lock(directory_) && take_name()) return;
  release();
  fail("another run is using {}; stop it, or name another --output", folder.string());
}

FolderLock::~FolderLock() { release(); }

/// A lock on the folder is lost if the folder is deleted. The name of an abstract socket, on which
/// nothing listens, stays taken on this host for as long as the process lives.
bool FolderLock::take_name() {
  std::error_code unknown;  // containers may have different folders of one name
  const std::string mounts = std::filesystem::read_symlink("/proc/self/ns/mnt", unknown);
  sockaddr_un address{AF_UNIX, {}};
  fmt::format("deepshard-{:016x}", std::hash<std::string>()(mounts + folder_.string()))
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  name_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return name_ < 0 || succeeds_soon([&] {
           return bind(name_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
                  errno != EADDRINUSE;
         });
}

void FolderLock::renew() {
  struct stat held{};
  struct stat named{};
  if (fstat(directory_, &held) == 0 && stat(folder_.c_str(), &named) == 0 &&
      held.st_ino == named.st_ino)
    return;
  std::error_code reported_by_the_next_checkpoint;
  std::filesystem::create_directories(folder_, reported_by_the_next_checkpoint);
  if (directory_ >= 0) close(directory_);
  directory_ = open_directory(folder_);
  flock(directory_, LOCK_EX | LOCK_NB);
}

void FolderLock::release() {
  for (const int file : {directory_, name_}) {
    if (file >= 0) close(file);
  }
}

}  // namespace deepshard::storage
