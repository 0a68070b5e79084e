#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/launcher/commands.h>

#include <nlohmann/json.hpp>

// A run's flags go into the metadata of its saves, so that a resume need not repeat them.
namespace deepshard::launcher {

nlohmann::json flags_to_json(const TrainArguments& arguments);

/// Gives `arguments` the save's value of each flag that the command line lacks, and returns those
/// that it has changed. A `fork` takes none that says where the run writes.
std::vector<std::string> restore_flags(const checkpoints::Manifest& save, int ranks, bool fork,
                                       TrainArguments& arguments);

/// An empty object if `train` has written none.
nlohmann::json metadata_of(const checkpoints::Manifest& save);

}  // namespace deepshard::launcher
