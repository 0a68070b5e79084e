#include <deepshard/parallel/pipeline/report.h>
#include <fmt/format.h>

#include <algorithm>

namespace deepshard {

std::string PipelineReport::to_string() const {
  std::string text = fmt::format("pipeline: ms per batch of {} micro-batches, over {} batches\n",
                                 micro_batches, batches);
  text += "stage   forward recompute  backward   waiting  live  peak MiB  retries  layers\n";
  const auto busy = [](const Stage& stage) {
    return stage.forward + stage.recompute + stage.backward;
  };
  double mean = 0;
  bool stalled = false;
  for (size_t i = 0; i < stages.size(); ++i) {
    const Stage& s = stages[i];
    text += fmt::format("{:5} {:9.1f} {:9.1f} {:9.1f} {:9.1f} {:5} {:9} {:8}  {}\n", i,
                        1e3 * s.forward, 1e3 * s.recompute, 1e3 * s.backward, 1e3 * s.waiting,
                        s.live_micro_batches, s.peak_bytes >> 20, s.allocator_retries, s.layers);
    mean += busy(s) / static_cast<double>(stages.size());
    stalled = stalled || s.allocator_retries > 0;
  }
  text += fmt::format(
      "bubble: {:.1f}% of the time was waiting; (stages - 1) / (micro-batches + stages - 1) is "
      "{:.1f}%",
      100 * bubble, 100 * ideal_bubble);
  const auto slowest = std::ranges::max_element(stages, {}, busy);
  if (!exact) {
    text +=
        "\nthese are the host's times; wall_clock_breakdown waits for the GPU, and gives its own";
  } else if (slowest != stages.end() && busy(*slowest) > 1.1 * mean) {
    text += fmt::format(
        "\nstage {} works {:.0f}% longer than the mean; try pipeline.partition \"time\", or "
        "deepshard.pipeline.balance",
        slowest - stages.begin(), 100 * (busy(*slowest) / mean - 1));
  }
  if (stalled)
    text +=
        "\nmemory is nearly full, and each retry stalls the GPU; more activation checkpointing, "
        "or smaller micro-batches, may be faster";
  return text;
}

}  // namespace deepshard
