#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/launcher/commands.h>

#include <filesystem>

namespace deepshard::launcher {

/// `--output`, which no other run can use while this lives.
class RunFolder {
 public:
  /// Collective. Throws SharedError, before any training, if the flags do not fit what is there.
  RunFolder(const SaveArguments& arguments, const Group& world);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// The save to go on from; empty for a new run.
  const std::string& origin() const { return origin_; }

  /// Whether that lies in another folder.
  bool forks() const { return forks_; }

 private:
  void open(const SaveArguments& arguments);
  void lock(const std::string& folder);

  std::string origin_;
  bool forks_ = false;
  int lock_ = -1;
};

}  // namespace deepshard::launcher
