#pragma once

#include <deepshard/common/api.h>

#include <cstdint>
#include <string>
#include <vector>

namespace deepshard {

/// Shows where a pipeline's time has gone. Times are mean seconds per training batch, without the
/// optimizer step.
struct DEEPSHARD_API PipelineReport {
  struct Stage {
    std::string layers;  ///< such as "wte to h.5"
    double forward = 0;
    double recompute = 0;
    double backward = 0;             ///< without recompute
    double waiting = 0;              ///< for other stages, and for transfers
    int64_t live_micro_batches = 0;  ///< the most that were between forward and backward
    /// This is the peak since the process began: of the tensors on a GPU, or else of the whole
    /// process.
    int64_t peak_bytes = 0;
    /// Counts how often a GPU's allocator has stalled to free its cache since the process began.
    int64_t allocator_retries = 0;
  };

  std::vector<Stage> stages;
  int64_t batches = 0;
  int64_t micro_batches = 0;  ///< in the last batch
  double bubble = 0;          ///< the share of all stages' time that was waiting
  double ideal_bubble = 0;    ///< (stages - 1) / (micro-batches + stages - 1)
  /// This is false on a GPU without `wall_clock_breakdown`, where times show only how long queueing
  /// took.
  bool exact = true;

  /// Returns a table of the times, followed by advice.
  std::string to_string() const;
};

}  // namespace deepshard
