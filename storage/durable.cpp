#include <deepshard/common/fail.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/storage/durable.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>
#include <vector>

namespace deepshard::storage {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDiskBlock = 4096;
constexpr size_t kWriteBuffer = size_t{4} << 20;

[[noreturn]] void cannot(std::string_view action, const fs::path& path, int cause) {
  const bool full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
  fail("cannot {} {}: {}{}", action, path.string(), std::generic_category().message(cause),
       full ? "; the disk is full, so free some space, or name another folder" : "");
}

void sync_folder(const fs::path& folder) {
  const int file = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  const int cause = file < 0 || fsync(file) != 0 ? errno : 0;
  if (file >= 0) close(file);
  if (cause != 0 && cause != EINVAL) cannot("sync", folder, cause);  // some file systems cannot
}

}  // namespace

FileWriter::FileWriter(fs::path path)
    : path_(std::move(path)),
      buffer_(static_cast<char*>(std::aligned_alloc(kDiskBlock, kWriteBuffer)), std::free),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (file_ < 0 || !buffer_) cannot("create", path_, errno);
  direct_ = set_direct(true);
}

FileWriter::~FileWriter() {
  if (file_ >= 0) close(file_);
}

void FileWriter::append(std::string_view bytes) {
  constexpr size_t kCached = size_t{128} << 10;  // so that the checksum reads from the cache
  while (!bytes.empty()) {
    const size_t length =
        bytes.copy(buffer_.get() + filled_, std::min(kCached, kWriteBuffer - filled_));
    result_.checksum = checksum({buffer_.get() + filled_, length}, result_.checksum);
    bytes.remove_prefix(length);
    filled_ += length;
    if (filled_ == kWriteBuffer) drain();
  }
}

WriteResult FileWriter::finish() {
  if (direct_) direct_ = !set_direct(false);  // the rest is no whole number of blocks
  drain();
  if (fsync(file_) != 0 || close(std::exchange(file_, -1)) != 0) cannot("write", path_, errno);
  return result_;
}

void FileWriter::drain() {
  for (size_t done = 0; done < filled_;) {
    const ssize_t written = write(file_, buffer_.get() + done, filled_ - done);
    const int cause = written == 0 ? EIO : errno;
    if (written > 0) {
      done += written;
    } else if (cause == EINVAL && std::exchange(direct_, false)) {
      set_direct(false);
    } else if (cause != EINTR) {
      cannot("write", path_, cause);
    }
  }
  result_.bytes += static_cast<int64_t>(std::exchange(filled_, 0));
}

bool FileWriter::set_direct(bool on) const { return fcntl(file_, F_SETFL, on ? O_DIRECT : 0) == 0; }

void write_file(const fs::path& path, std::string_view bytes) {
  FileWriter file(path);
  file.append(bytes);
  file.finish();
}

WriteResult checksum_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> buffer(size_t{1} << 20);
  WriteResult result;
  while (file) {
    file.read(buffer.data(), std::ssize(buffer));
    result.bytes += file.gcount();
    result.checksum =
        checksum({buffer.data(), static_cast<size_t>(file.gcount())}, result.checksum);
  }
  if (!file.eof()) cannot("read", path, errno);
  return result;
}

void make_folder(const fs::path& folder) {
  std::error_code fault;
  if (fs::create_directories(folder, fault)) sync_folder(folder / "..");
  if (fault) cannot("create the folder", folder, fault.value());
  if (access(folder.c_str(), W_OK | X_OK) != 0) cannot("write in", folder, errno);
}

void publish(const fs::path& folder, const fs::path& name) {
  sync_folder(folder);
  if (rename(folder.c_str(), name.c_str()) != 0) cannot("create", name, errno);
  sync_folder(fs::absolute(name).parent_path());
}

}  // namespace deepshard::storage
