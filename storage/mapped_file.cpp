#include <c10/util/ScopeExit.h>
#include <deepshard/common/fail.h>
#include <deepshard/storage/mapped_file.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace deepshard::storage {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& why) {
    fail("cannot read {}: {}", path.string(), why);
  };
  const auto last_error = [] { return std::generic_category().message(errno); };
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would block
  if (file < 0) refuse(last_error());
  const auto closing = c10::make_scope_exit([file] { close(file); });
  struct stat info{};
  if (fstat(file, &info) != 0) refuse(last_error());
  if (S_ISDIR(info.st_mode)) refuse("it is a folder; name a file");
  if (!S_ISREG(info.st_mode)) refuse("it is a pipe or a device; save it to a file first");
  if (info.st_size == 0) return;
  size_ = static_cast<size_t>(info.st_size);
  address_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
  if (address_ == MAP_FAILED) refuse(last_error());
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) munmap(address_, size_);
}

}  // namespace deepshard::storage
