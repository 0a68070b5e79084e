#pragma once

#include <deepshard/comm/group.h>

#include <array>

namespace deepshard::data {

/// A data file that must keep its contents for as long as a run lasts.
class WatchedFile {
 public:
  /// Create it before the file is first read. The first `header` bytes do not count.
  explicit WatchedFile(std::string path, int64_t header = 0);

  /// Collective. The ranks read every byte once between them, and all get its checksum.
  std::string measure(const Group& world);

  /// After `measure`. Throws Error if the contents have changed. It reads them only if the file's
  /// times say that they may have. A file that was removed stays readable through its open handle.
  void check();

 private:
  using Status = std::array<int64_t, 6>;
  std::optional<Status> status() const;
  /// Of every `parts`-th block. The parts' results add up to that of the whole.
  uint64_t sum_of_blocks(int64_t part, int64_t parts) const;
  [[noreturn]] void refuse() const;

  std::string path_;
  int64_t header_;
  std::optional<Status> status_;
  uint64_t checksum_ = 0;
};

}  // namespace deepshard::data
