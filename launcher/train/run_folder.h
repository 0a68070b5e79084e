#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/storage/folder_lock.h>

namespace deepshard::launcher {

/// The checkpoint from which a run resumes.
struct Origin {
  /// Collective. Finds the checkpoint that the flags select, without changing any file. Throws
  /// AllRanksError if they require one that does not exist.
  static Origin find(const CheckpointArguments& arguments, const Group& world);

  std::string checkpoint;  ///< empty for a new run
  bool fork = false;       ///< whether the checkpoint is outside --output
};

/// The folder of a run's checkpoints. No other run can use it while this object exists.
class RunFolder {
 public:
  /// Collective. Throws AllRanksError, before any training, if the flags conflict with the folder's
  /// contents.
  RunFolder(const CheckpointArguments& arguments, const Origin& origin, const Group& world);

  /// Returns the folder's path. Without --output, it is empty until `create` is called.
  const std::string& path() const { return path_; }

  /// Collective. Makes a folder with a new name in the working directory.
  void create(const Group& world);

  /// Renews the folder's lock. Call it often, because the folder may have been deleted.
  void renew_lock();

 private:
  std::string path_;
  std::unique_ptr<storage::FolderLock> lock_;  // on rank 0
};

}  // namespace deepshard::launcher
