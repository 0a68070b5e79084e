#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/data/watched_file.h>
#include <deepshard/storage/checksum.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <sys/stat.h>

#include <fstream>

namespace deepshard::data {

WatchedFile::WatchedFile(std::string path, int64_t header)
    : path_(std::move(path)), header_(header), status_(status()) {}

std::string WatchedFile::measure(const Group& world) {
  uint64_t local_sum = 0;
  comm::fail_together(
      world,
      [&] {
        local_sum = sum_of_blocks(world.rank(), world.size());
        if (status() != status_) refuse();
      },
      "reading the data");
  checksum_ = 0;
  for (const int64_t part : comm::gather_numbers(world, std::array{static_cast<int64_t>(local_sum)},
                                                 "the data's checksum"))
    checksum_ += static_cast<uint64_t>(part);
  return fmt::format("{:016x}", checksum_);
}

void WatchedFile::check() {
  const std::optional<Status> now = status();
  if (!now || now == status_) return;
  if (sum_of_blocks(0, 1) != checksum_) refuse();
  status_ = now;
}

std::optional<WatchedFile::Status> WatchedFile::status() const {
  struct stat info{};
  if (stat(path_.c_str(), &info) != 0) return std::nullopt;
  return Status{static_cast<int64_t>(info.st_ino),
                info.st_size,
                info.st_mtim.tv_sec,
                info.st_mtim.tv_nsec,
                info.st_ctim.tv_sec,
                info.st_ctim.tv_nsec};
}

uint64_t WatchedFile::sum_of_blocks(int64_t part, int64_t parts) const {
  constexpr int64_t kBlock = int64_t{4} << 20;
  std::ifstream file(path_, std::ios::binary);
  std::vector<char> buffer(kBlock);
  uint64_t sum = 0;
  for (int64_t block = part; file; block += parts) {
    file.seekg(header_ + block * kBlock).read(buffer.data(), kBlock);
    const auto length = static_cast<size_t>(file.gcount());
    if (length > 0) sum += mix(block, storage::checksum({buffer.data(), length}));
  }
  if (!file.eof()) fail("cannot read {}: {}", path_, std::generic_category().message(errno));
  return sum;
}

void WatchedFile::refuse() const {
  fail(
      "the data file {} has changed during the run, so nothing more is saved; put the old contents "
      "back, and resume from the last checkpoint or start anew",
      path_);
}

}  // namespace deepshard::data
