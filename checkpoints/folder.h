#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/comm/group.h>

#include <set>

// A run's folder holds saves named 0003-step-200. The first number counts them, so their order
// holds when a run goes back to an earlier step. Only whole saves ever have such a name.
namespace deepshard::checkpoints {

using Path = std::filesystem::path;

/// Whether it is named so.
bool has_serial(const Path& save);

/// The oldest first.
std::vector<Path> list(const Path& folder);

/// A save itself, or a run's newest. Throws Error if there is none.
Path find(const Path& path);

/// Throws Error if the folder is itself a save, or if its newest is another run's.
void require_own(const Path& folder, const std::string& run);

/// Clears away unfinished saves, and makes the folder in which the next is written.
Path begin(const Path& folder, int64_t step);
/// Returns its final name.
Path commit(const Path& unfinished, const Manifest& manifest);
void discard(const Path& save);

/// Removes all but the last `keep` (0: all) of a run's saves, and perhaps those of other runs.
/// Those that are `abandoned`, or lack a file, do not count. Temporary ones count apart: two stay,
/// and with a `keep` only until there is a later save of the other kind.
void prune(const Path& folder, const std::string& run, int64_t keep, bool others,
           const std::set<Path>& abandoned);

/// Collective. Reads every byte once, and returns what is wrong, naming the files; empty if
/// nothing.
std::string find_damage(const Path& save, const Group& readers);

/// Collective. Throws AllRanksError with that, and the name of the last good save beside it.
void require_intact(const Path& save, const Group& readers);

}  // namespace deepshard::checkpoints
