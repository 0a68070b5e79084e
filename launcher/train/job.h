#pragma once

#include <deepshard/engine/engine.h>
#include <deepshard/launcher/commands.h>
#include <deepshard/launcher/train/metrics.h>
#include <deepshard/launcher/train/run_folder.h>
#include <deepshard/launcher/train/workload.h>

#include <memory>
#include <optional>

namespace deepshard::launcher {

/// Everything that a training run needs, checked.
struct Job {
  at::Device device = at::kCPU;
  std::unique_ptr<RunFolder> folder;
  Workload work;
  int64_t training_samples = 0;
  int64_t held_out_samples = 0;  ///< which follow those
  std::unique_ptr<Engine> engine;
  std::optional<MetricsFile> metrics;  ///< on rank 0
  int64_t step = 0;                    ///< the last one done
  int64_t samples = 0;                 ///< how far the order of samples has been followed

  bool is_pipeline() const { return engine->model()->as<Pipeline>() != nullptr; }
};

/// What a run takes over from a save, before that is loaded.
struct Resumption : Origin {
  std::vector<std::string> restored_flags;
  std::string metrics_line;        ///< how the save's line in the metrics starts
  std::optional<bool> took_bytes;  ///< whether the run read text without a tokenizer
};

/// Collective. If the run resumes, it completes `arguments` from the save. Throws
/// comm::AllRanksError.
Resumption prepare_resumption(TrainArguments& arguments, const Group& world);

/// Collective. Bad input on any rank throws comm::AllRanksError on all.
Job set_up(const TrainArguments& arguments, const Resumption& from, const Group& world,
           Progress& progress);

}  // namespace deepshard::launcher
