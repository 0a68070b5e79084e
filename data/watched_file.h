#pragma once

#include <deepshard/comm/group.h>

#include <array>

namespace deepshard::data {

/// Detects changes to a data file, which must keep its contents for as long as a run lasts.
class WatchedFile {
 public:
  /// Create it before the file is first read. The first `header` bytes do not count.
  explicit WatchedFile(std::string path, int64_t header = 0);

  /// Returns the file's checksum. This is a collective: each rank reads a part of the file.
  std::string measure(const Group& world);

  /// Throws Error if the contents have changed since `measure`. It reads them only if the file's
  /// timestamps show that they may have. A file that was removed stays readable through its open
  /// handle.
  void check();

 private:
  using Status = std::array<int64_t, 6>;
  std::optional<Status> status() const;
  /// Sums the checksums of every `parts`-th block. The results of all parts add up to the file's.
  uint64_t sum_of_blocks(int64_t part, int64_t parts) const;
  [[noreturn]] void refuse() const;

  std::string path_;
  int64_t header_;
  std::optional<Status> status_;
  uint64_t checksum_ = 0;
};

}  // namespace deepshard::data
