#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/storage/folder_lock.h>

namespace deepshard::launcher {

/// The save that a run goes on from.
struct Origin {
  /// Collective. It changes nothing. Throws AllRanksError if the flags call for a save that is
  /// absent.
  static Origin find(const SaveArguments& arguments, const Group& world);

  std::string save;   ///< empty for a new run
  bool fork = false;  ///< it lies outside --output
};

/// The folder of a run's saves, which no other run can use while this lives.
class RunFolder {
 public:
  /// Collective. Throws AllRanksError, before any training, if the flags do not fit what is there.
  RunFolder(const SaveArguments& arguments, const Origin& origin, const Group& world);

  /// Empty until `create`, if there is no --output.
  const std::string& path() const { return path_; }

  /// Collective. Makes a folder with a new name in the working directory.
  void create(const Group& world);

  /// Call it often: the folder may have been deleted.
  void renew_lock();

 private:
  std::string path_;
  std::unique_ptr<storage::FolderLock> lock_;  // on rank 0
};

}  // namespace deepshard::launcher
