#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/launcher/commands.h>

#include <nlohmann/json.hpp>

// A run's flags go into the metadata of its checkpoints, so that a resume need not repeat them.
namespace deepshard::launcher {

nlohmann::json flags_to_json(const TrainArguments& arguments, bool follows_recipe);

/// Gives `arguments` the checkpoint's value of each flag that the command line lacks, and returns
/// the flags that it changed. A `fork` does not restore the flags that control the run's output.
std::vector<std::string> restore_flags(const checkpoints::Manifest& manifest, int ranks, bool fork,
                                       TrainArguments& arguments);

/// Returns the metadata that `train` wrote into a checkpoint, or an empty object if there is none.
nlohmann::json metadata_of(const checkpoints::Manifest& manifest);

}  // namespace deepshard::launcher
