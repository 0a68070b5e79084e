#pragma once

#include <deepshard/parallel/pipeline/report.h>
#include <deepshard/parallel/pipeline/stage.h>

namespace deepshard::pipeline {

/// Accumulates one stage's times, in seconds, over some training batches.
struct StageTimers {
  double forward = 0;
  double recompute = 0;
  double backward = 0;  ///< with recompute
  double total = 0;
  int64_t batches = 0;
  int64_t micro_batches = 0;
  int64_t most_live = 0;

  void add(const StageTimers& later);
  /// Collective over `stages`. Gathers all stages' times into a report.
  PipelineReport report(const Stage& stage, const Group& stages, at::Device where,
                        bool synchronized) const;
};

}  // namespace deepshard::pipeline
