#pragma once

#include <deepshard/device/worker.h>

#include <cstdint>
#include <filesystem>
#include <future>
#include <memory>
#include <span>

namespace deepshard::storage {

/// A scratch file that has no name, so that it is never left behind, however the process ends.
/// Reads and writes run in order on a background thread; their memory must live until their future
/// is ready.
class SpillFile {
 public:
  /// Creates the file in `folder`, or throws Error. `setting` is the option that chose the folder,
  /// which messages name.
  SpillFile(const std::filesystem::path& folder, const std::string& setting);
  ~SpillFile();
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;

  /// Reserves disk space now, which reads as zeros. Throws Error if there is none.
  void reserve(int64_t offset, int64_t bytes);

  /// These queue a write or a read. If it fails, the future throws Error.
  std::shared_future<void> write(int64_t offset, std::span<std::byte> bytes);
  std::shared_future<void> read(int64_t offset, std::span<std::byte> bytes);

  /// Whether the folder is on a file system in memory, such as tmpfs.
  bool is_in_memory() const;

 private:
  std::shared_future<void> post(std::function<void()> job);
  void transfer(bool writing, int64_t offset, std::span<std::byte> bytes) const;

  [[noreturn]] void refuse(std::string_view action, int cause, int64_t offset) const;

  std::string place_;
  int file_ = -1;
  device::Worker worker_;
};

}  // namespace deepshard::storage
