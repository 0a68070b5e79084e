#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/comm/group.h>

#include <set>

// A run's folder holds checkpoints with names such as 0003-step-200. The first number is a serial
// number, so their order holds when a run goes back to an earlier step. Only complete checkpoints
// ever have such a name.
namespace deepshard::checkpoints {

using Path = std::filesystem::path;

/// Returns whether the path has a name such as 0003-step-200.
bool has_serial(const Path& checkpoint_dir);

/// Lists the checkpoints in a run's folder, oldest first.
std::vector<Path> list(const Path& folder);

/// Returns `path` if it is a checkpoint, or else the newest checkpoint in it, or in the subfolder
/// that its file `latest` names. Throws Error if there is none.
Path find(const Path& path);

/// Throws Error if the folder is itself a checkpoint, or if its newest checkpoint belongs to
/// another run.
void require_same_run(const Path& folder, const std::string& run);

/// Removes unfinished checkpoints, and creates the folder in which the next one is written.
Path begin(const Path& folder, int64_t step);
/// Writes the manifest, renames the checkpoint to its final name, and returns that.
Path commit(const Path& unfinished, const Manifest& manifest);
void discard(const Path& checkpoint_dir);

/// Removes all but the last `keep` of a run's checkpoints, where 0 keeps all. With `others`, it
/// also removes those of other runs. Checkpoints that are `abandoned`, or lack a file, do not
/// count. Temporary ones count separately: two stay, and with a `keep` they stay only until there
/// is a later permanent one. The newest of those that were saved as the best always stays.
void prune(const Path& folder, const std::string& run, int64_t keep, bool others,
           const std::set<Path>& abandoned);

/// Collective. Reads every byte of a checkpoint once, and returns what is wrong, naming the files.
/// The text is empty if the checkpoint is intact.
std::string find_damage(const Path& checkpoint_dir, const Group& readers);

/// Collective. If the checkpoint is damaged, throws an AllRanksError that describes the damage and
/// names the last good checkpoint in the same folder.
void require_intact(const Path& checkpoint_dir, const Group& readers);

}  // namespace deepshard::checkpoints
