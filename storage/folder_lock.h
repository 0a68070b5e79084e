#pragma once

#include <filesystem>

namespace deepshard::storage {

/// Locks an open file until it is closed. It waits a few seconds, as a job that was just killed may
/// still be ending, and returns false if another process then has the lock. A file system without
/// locks goes unguarded.
bool try_to_lock(int file);

/// Keeps other processes from locking a folder of this name, even if the folder is deleted.
class FolderLock {
 public:
  /// Throws Error if another process holds the lock.
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// Recreates and locks the folder if it was deleted, so that other hosts see the lock too.
  void renew();

 private:
  bool take_name();
  void release();

  std::filesystem::path folder_;
  int directory_ = -1;
  int name_ = -1;
};

}  // namespace deepshard::storage
