#pragma once

#include <deepshard/device/worker.h>

#include <cstdint>
#include <filesystem>
#include <future>
#include <memory>
#include <span>

namespace deepshard::storage {

/// A scratch file that has no name, so that no ending of the process leaves it behind. Reads and
/// writes run in order on a thread of its own; their memory must live until their future is ready.
class SpillFile {
 public:
  /// Throws Error if the file cannot be created there.
  /// `setting` names, in messages, what chose the folder.
  SpillFile(const std::filesystem::path& folder, const std::string& setting);
  ~SpillFile();
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;

  /// Claims disk space now, which reads as zeros. Throws Error if there is none.
  void reserve(int64_t offset, int64_t bytes);

  /// The futures throw Error.
  std::shared_future<void> write(int64_t offset, std::span<std::byte> bytes);
  std::shared_future<void> read(int64_t offset, std::span<std::byte> bytes);

  /// Whether the folder is itself held in memory.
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
