#pragma once

#include <deepshard/engine/engine.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/train/batches.h>
#include <deepshard/launcher/train/metrics.h>
#include <deepshard/launcher/train/run_folder.h>

#include <memory>
#include <optional>

namespace deepshard::launcher {

struct Resumption;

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
  bool follows_recipe = false;  ///< the Trainer's

  bool is_pipeline() const { return engine->model()->as<Pipeline>() != nullptr; }
};

/// Collective. Opens the model and the data, creates the engine, and loads the checkpoint if the
/// run resumes. Bad input on any rank throws comm::AllRanksError on all ranks.
Job set_up(const TrainArguments& arguments, const Resumption& from, const Group& world,
           Progress& progress);

}  // namespace deepshard::launcher
