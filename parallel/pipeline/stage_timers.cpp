#include <deepshard/comm/object_collectives.h>
#include <deepshard/device/accelerator.h>
#include <deepshard/parallel/pipeline/stage_timers.h>
#include <sys/resource.h>

#include <cmath>

namespace deepshard::pipeline {

void StageTimers::add(const StageTimers& later) {
  forward += later.forward;
  recompute += later.recompute;
  backward += later.backward;
  total += later.total;
  batches += later.batches;
  micro_batches = later.micro_batches;
  most_live = std::max(most_live, later.most_live);
}

PipelineReport StageTimers::report(const Stage& stage, const Group& stages, at::Device where,
                                   bool synchronized) const {
  const device::Accelerator* accelerator = device::accelerator_of(where);
  rusage process{};
  getrusage(RUSAGE_SELF, &process);
  const auto mean = [&](double seconds) -> int64_t {
    return std::llround(1e9 * seconds / static_cast<double>(std::max<int64_t>(batches, 1)));
  };
  const std::array mine{mean(total),
                        mean(forward),
                        mean(recompute),
                        mean(backward - recompute),
                        most_live,
                        accelerator != nullptr ? accelerator->peak_bytes(where.index())
                                               : int64_t{process.ru_maxrss} << 10,
                        accelerator != nullptr ? accelerator->allocator_retries(where.index()) : 0};
  const std::vector<int64_t> all = comm::gather_numbers(stages, mine, "the pipeline's report");
  const auto seconds = [&](size_t at) { return static_cast<double>(all[at]) / 1e9; };

  // The stages start together, and one that ends early waits for the optimizer step.
  double span = 0;
  for (size_t at = 0; at < all.size(); at += mine.size()) span = std::max(span, seconds(at));
  PipelineReport report{{},
                        batches,
                        micro_batches,
                        0,
                        batches > 0 ? ideal_bubble(stage.count(), micro_batches) : 0,
                        where.is_cpu() || synchronized};
  for (int i = 0; i < stage.count(); ++i) {
    const size_t at = i * mine.size();
    const double waiting = span - seconds(at + 1) - seconds(at + 2) - seconds(at + 3);
    report.stages.push_back({stage.layers_of(i), seconds(at + 1), seconds(at + 2), seconds(at + 3),
                             waiting, all[at + 4], all[at + 5], all[at + 6]});
    if (span > 0) report.bubble += waiting / span / stage.count();
  }
  return report;
}

}  // namespace deepshard::pipeline
