#include <deepshard/activation/budget/plan.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

/// Accepts the candidates in order, each one if it still fits.
Plan take_in_order(const MemoryTimeline& timeline, std::span<const KeepCandidate> candidates,
                   int64_t room, const Vote& unanimous) {
  std::map<RegionKey, std::vector<const RegionLifetime*>> lifetimes;
  for (const RegionLifetime& lifetime : timeline.lifetimes)
    lifetimes[lifetime.region].push_back(&lifetime);
  std::vector<int64_t> peaks = timeline.peaks;
  Plan plan;
  for (const Mode mode : {Mode::keep, Mode::recompute}) {
    for (const KeepCandidate& candidate : candidates) {
      if (plan.modes.contains(candidate.region)) continue;
      const auto add = [&](int sign) {
        bool fits = true;
        for (const RegionLifetime* lifetime : lifetimes[candidate.region]) {
          const int64_t bytes = mode == Mode::keep ? lifetime->to_keep : lifetime->to_recompute;
          for (size_t at = lifetime->first; bytes > 0 && at < lifetime->end; ++at) {
            peaks[at] += sign * bytes;
            fits = fits && peaks[at] <= room;
          }
        }
        return fits;
      };
      if (unanimous(add(1))) {
        plan.modes[candidate.region] = mode;
        if (mode == Mode::keep) plan.nanoseconds += candidate.nanoseconds;
      } else {
        add(-1);
      }
    }
  }
  if (!peaks.empty()) plan.peak = std::ranges::max(peaks);
  return plan;
}

}  // namespace

Mode Plan::mode_of(RegionKey region) const {
  const auto found = modes.find(region);
  return found == modes.end() ? Mode::offload : found->second;
}

Plan choose_plan(const MemoryTimeline& timeline, std::span<const KeepCandidate> candidates,
                 int64_t room, const Vote& unanimous) {
  const auto by = [&](const auto& worth) {
    std::vector<KeepCandidate> order(candidates.rbegin(), candidates.rend());
    std::ranges::stable_sort(order, std::greater(), worth);
    return take_in_order(timeline, order, room, unanimous);
  };
  // Either order alone can be far from the best: cheap small savings may crowd out a large one.
  Plan dense = by([](const KeepCandidate& candidate) {
    return static_cast<double>(candidate.nanoseconds) / static_cast<double>(candidate.bytes + 1);
  });
  Plan large = by(&KeepCandidate::nanoseconds);
  return large.nanoseconds > dense.nanoseconds ? std::move(large) : std::move(dense);
}

}  // namespace deepshard::activation
