#pragma once

#include <deepshard/comm/group.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/train/run_record.h>

namespace deepshard::launcher {

/// The local places of a language model's inputs.
struct Inputs {
  std::string model;    ///< a folder or a preset
  std::string adapter;  ///< a folder, or empty
  // These are folders of prepared data. Each is empty if its files are read as one stream.
  std::string training;
  std::string evaluation;
};

/// Collective. Fetches the model and prepares the data, where they need it. Rank 0 does that for
/// the job, and only ranks that cannot see its results repeat it. `resumed` is null for a new run.
/// Throws AllRanksError.
Inputs locate_inputs(const TrainArguments& arguments, const RunRecord* resumed, const Group& world,
                     Progress& progress);

/// Returns the flags for reading --eval-data.
data::DataArguments evaluation_data(const TrainArguments& arguments);

}  // namespace deepshard::launcher
