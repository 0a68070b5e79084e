#include <deepshard/activation/budget/plan.h>

#include <random>

namespace deepshard::activation {
namespace {

const Vote kAlone = [](bool fits) { return fits; };

int64_t peak_of(const MemoryTimeline& timeline, const Plan& plan) {
  int64_t most = 0;
  for (size_t at = 0; at < timeline.peaks.size(); ++at) {
    int64_t bytes = timeline.peaks[at];
    for (const RegionLifetime& lifetime : timeline.lifetimes) {
      const Mode mode = plan.mode_of(lifetime.region);
      if (lifetime.first <= at && at < lifetime.end && mode != Mode::offload)
        bytes += mode == Mode::keep ? lifetime.to_keep : lifetime.to_recompute;
    }
    most = std::max(most, bytes);
  }
  return most;
}

TEST(MemoryBudgetPlan, FitsAndLeavesNothingOutThatWouldFit) {
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random()) % end; };
  for (int trial = 0; trial < 500; ++trial) {
    MemoryTimeline timeline;
    for (int64_t left = 1 + below(20); left > 0; --left) timeline.peaks.push_back(below(100));
    std::vector<KeepCandidate> candidates;
    for (RegionKey region = 0, count = below(10); region < count; ++region) {
      candidates.push_back({region, 1 + below(60), 1 + below(1000)});
      for (int64_t runs = 1 + below(3); runs > 0; --runs) {
        const int64_t first = below(std::ssize(timeline.peaks));
        const int64_t end = first + 1 + below(std::ssize(timeline.peaks) - first);
        timeline.lifetimes.push_back({region, static_cast<size_t>(first), static_cast<size_t>(end),
                                      candidates.back().bytes / 4, candidates.back().bytes});
      }
    }
    const int64_t room = 100 + below(300);
    const Plan plan = choose_plan(timeline, candidates, room, kAlone);
    ASSERT_EQ(plan.peak, peak_of(timeline, plan));
    ASSERT_LE(plan.peak, room);
    for (const KeepCandidate& candidate : candidates) {
      if (plan.mode_of(candidate.region) == Mode::keep) continue;
      Plan more = plan;
      more.modes[candidate.region] =
          plan.mode_of(candidate.region) == Mode::offload ? Mode::recompute : Mode::keep;
      ASSERT_GT(peak_of(timeline, more), room);
    }
  }
}

TEST(MemoryBudgetPlan, SavesTheMostTime) {
  const auto kept = [](const std::vector<KeepCandidate>& candidates, const Vote& vote = kAlone) {
    MemoryTimeline timeline{{0}, {}};
    for (const KeepCandidate& candidate : candidates)
      timeline.lifetimes.push_back({candidate.region, 0, 1, 0, candidate.bytes});
    const Plan plan = choose_plan(timeline, candidates, 100, vote);
    std::string regions;
    for (const auto& [region, mode] : plan.modes)
      regions += mode == Mode::keep ? std::to_string(region) : "";
    return regions;
  };
  EXPECT_EQ(kept({{1, 50, 5}, {2, 50, 5}, {3, 50, 5}}), "23");
  EXPECT_EQ(kept({{1, 50, 9}, {2, 100, 10}, {3, 50, 9}}), "13");
  EXPECT_EQ(kept({{1, 1, 2}, {2, 100, 90}}), "2");
  EXPECT_EQ(kept({{1, 1, 2}}, [](bool) { return false; }), "");
}

}  // namespace
}  // namespace deepshard::activation
