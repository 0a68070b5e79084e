#pragma once

#include <deepshard/launcher/train/job.h>

namespace deepshard::launcher {

/// The settings that a resumed run takes from its checkpoint, before the engine loads it.
struct Resumption : Origin {
  std::vector<std::string> restored_flags;
  std::string metrics_line;         ///< the start of the checkpoint's line in --metrics
  std::optional<bool> took_bytes;   ///< whether the run read text without a tokenizer
  std::optional<RunRecord> record;  ///< an imported checkpoint has none
  int64_t step = 0;
  int64_t position = 0;  ///< in the order of the samples

  /// Returns the record, or null for a new run.
  const RunRecord* run() const { return record ? &*record : nullptr; }
};

/// Collective. If the run resumes, it completes `arguments` from the checkpoint. Throws
/// comm::AllRanksError on failure.
Resumption prepare_resumption(TrainArguments& arguments, const Group& world);

/// Collective. Loads the checkpoint into the job's engine. It refuses one
/// of another model, or of other data.
void resume(Job& job, const TrainArguments& arguments, const Resumption& from);

}  // namespace deepshard::launcher
