#pragma once

#include <deepshard/common/api.h>

#include <cstdint>
#include <string>
#include <vector>

namespace deepshard {

/// Where a pipeline's time has gone. Times are mean seconds per training batch, without the update.
struct DEEPSHARD_API PipelineReport {
  struct Stage {
    std::string layers;  ///< such as "wte to h.5"
    double forward = 0;
    double recompute = 0;
    double backward = 0;             ///< without recompute
    double waiting = 0;              ///< for other stages, and for transfers
    int64_t live_micro_batches = 0;  ///< the most that were between forward and backward
    /// Since the process began: of tensors on a GPU, or else of the whole process.
    int64_t peak_bytes = 0;
    /// Likewise, how often a GPU's allocator has stalled to free its cache.
    int64_t allocator_retries = 0;
  };

  std::vector<Stage> stages;
  int64_t batches = 0;
  int64_t micro_batches = 0;  ///< in the last
  double bubble = 0;          ///< the share of all stages' time that was waiting
  double ideal_bubble = 0;    ///< (stages - 1) / (micro-batches + stages - 1)
  /// False on a GPU without `wall_clock_breakdown`, where times show only how long queueing took.
  bool exact = true;

  /// A table, and what it suggests.
  std::string to_string() const;
};

}  // namespace deepshard
