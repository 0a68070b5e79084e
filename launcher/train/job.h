#pragma once

#include <deepshard/engine/engine.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/train/batches.h>
#include <deepshard/launcher/train/metrics.h>
#include <deepshard/launcher/train/run_folder.h>

#include <memory>
#include <optional>

namespace deepshard::launcher {

/// A job holds everything that a training run needs, after validation.
struct Job {
  at::Device device = at::kCPU;
  std::unique_ptr<RunFolder> folder;
  Workload work;
  int64_t training_samples = 0;
  int64_t held_out_samples = 0;  ///< they follow the training samples
  std::unique_ptr<Engine> engine;
  std::optional<MetricsFile> metrics;  ///< on rank 0
  int64_t step = 0;                    ///< the last completed step
  int64_t steps = 0;                   ///< the run's last step
  int64_t position = 0;                ///< in the sample order
  /// With --epochs, and for examples, no step spans two epochs.
  std::optional<Epochs> epochs;

  bool is_pipeline() const { return engine->model()->as<Pipeline>() != nullptr; }
};

/// The settings that a resumed run takes from its checkpoint, before the engine loads it.
struct Resumption : Origin {
  std::vector<std::string> restored_flags;
  std::string metrics_line;        ///< the start of the checkpoint's line in --metrics
  std::optional<bool> took_bytes;  ///< whether the run read text without a tokenizer
  std::optional<RunRecord> record;
  int64_t step = 0;

  /// Returns the record, or null for a new run.
  const RunRecord* run() const { return record ? &*record : nullptr; }
};

/// Collective. If the run resumes, it completes `arguments` from the checkpoint. Throws
/// comm::AllRanksError on failure.
Resumption prepare_resumption(TrainArguments& arguments, const Group& world);

/// Collective. Opens the model and the data, creates the engine, and loads the checkpoint if the
/// run resumes. Bad input on any rank throws comm::AllRanksError on all ranks.
Job set_up(const TrainArguments& arguments, const Resumption& from, const Group& world,
           Progress& progress);

}  // namespace deepshard::launcher
