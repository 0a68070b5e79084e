#pragma once

#include <deepshard/engine/engine.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/dataset.h>
#include <deepshard/launcher/metrics.h>
#include <deepshard/launcher/run_folder.h>
#include <deepshard/launcher/run_record.h>
#include <deepshard/models/language_model.h>

#include <memory>
#include <optional>

namespace deepshard::launcher {

/// Everything that a training run needs, checked.
struct Job {
  at::Device device = at::kCPU;
  std::unique_ptr<RunFolder> folder;
  std::unique_ptr<Dataset> data;
  std::shared_ptr<models::LanguageModel> model;
  std::unique_ptr<Engine> engine;
  std::optional<MetricsFile> metrics;  ///< on rank 0
  RunRecord record;
  int64_t step = 0;     ///< the last one done
  int64_t samples = 0;  ///< how far the order of samples has been followed
};

/// Collective. Bad input on any rank throws comm::SharedError on all.
Job set_up(const TrainArguments& arguments, const Group& world, Progress& progress);

}  // namespace deepshard::launcher
