#include <ATen/ops/from_blob.h>
#include <deepshard/activation/budget/planner.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

// The first step allocates the long-lived state, and warms up the libraries. The second is typical.
constexpr int kFirstSteps = 2;
constexpr size_t kMaxProfiles = 8;

bool is_true_on_any_rank(const Group& group, bool mine, const std::string& label) {
  return group.size() == 1 ? mine : comm::max_numbers<1>(group, {mine ? 1 : 0}, label)[0] != 0;
}

MemoryTimeline end_to_end(const std::deque<MemoryProfile>& profiles,
                          const std::map<RegionKey, MemoryProfile::RegionStats>& known) {
  MemoryTimeline all;
  for (const MemoryProfile& profile : profiles) {
    for (RegionLifetime lifetime : profile.timeline.lifetimes) {
      lifetime.first += all.peaks.size();
      lifetime.end += all.peaks.size();
      // The largest arguments may come in any run.
      lifetime.to_keep = std::max(lifetime.to_keep, known.at(lifetime.region).bytes);
      all.lifetimes.push_back(lifetime);
    }
    all.peaks.insert(all.peaks.end(), profile.timeline.peaks.begin(), profile.timeline.peaks.end());
  }
  return all;
}

}  // namespace

Planner::Planner(int64_t budget, c10::Device where, bool offloads, Ranks ranks)
    : budget_(budget),
      where_(where),
      offloads_(offloads),
      ranks_(std::move(ranks)),
      probe_(std::make_shared<device::MemoryProbe>(where, budget)) {}

/// The margin covers what a profile cannot foresee, such as the gaps between kept tensors.
int64_t Planner::margin() const { return budget_ / 40; }

/// Returns the part of the budget that is left for tensors.
int64_t Planner::room() const { return budget_ - margin() - other_ - reserve_; }

void Planner::begin_pass() {
  constexpr int64_t kLibraries = int64_t{64} << 20;  // which load their code on first use
  if (!profiler_)
    profiler_ = std::make_shared<MemoryProfiler>(probe_, where_,
                                                 margin() / 2 + (steps_ == 0 ? kLibraries : 0));
}

Planner::Choice Planner::choose(int64_t number, const std::string& name, int64_t elements) {
  begin_pass();
  const RegionKey region = mix(number, std::hash<std::string>()(name));
  const auto known = known_.find(region);
  const bool is_novel = known == known_.end() || elements > known->second.elements ||
                        ++runs_[region] > known->second.runs;
  is_minimal_ = is_true_on_any_rank(ranks_.lockstep, is_minimal_ || is_novel,
                                    "the memory budget: a region's mode");
  const Mode mode = is_minimal_ ? Mode::offload : plan_.mode_of(region);
  if (mode == Mode::offload || (mode == Mode::recompute && !offloads_))
    return {mode, profiler_->enter(region, {number, name, elements}, is_minimal_)};
  was_minimal_ = false;
  profiler_->mark();
  return {mode, nullptr};
}

Planner::StepSummary Planner::end_step(bool typical) {
  begin_pass();
  MemoryProfile profile = std::exchange(profiler_, nullptr)->finish();
  runs_.clear();
  const bool ended_minimal = std::exchange(is_minimal_, false);
  const bool all_minimal = std::exchange(was_minimal_, true);
  if (!typical) {
    device::MemoryProbe::trim_heap();
    return {};
  }

  const int64_t need = profile.peak();
  const int64_t peak = profile.most.record > budget_ ? std::max(need, profile.most.record) : need;
  other_ = profile.most.other;
  bool is_stale = false;
  if (steps_ == 0) {
    first_peak_ = need;
  } else if ((ended_minimal && all_minimal) || steps_ < kFirstSteps) {
    remember(std::move(profile));
    reserve_ = 0;
    is_stale = true;
  } else if (!ended_minimal && need > budget_ - margin() / 4) {
    reserve_ = std::max(reserve_, need - other_ - plan_.peak);
    is_stale = room() < planned_room_;
  }
  steps_ = std::min(steps_ + 1, kFirstSteps);

  // Kept activations cannot be told apart from other memory, so a step that switched to the
  // minimum-memory mode half-way gives no usable profile.
  const auto [most, replan, profile_next] = comm::max_numbers<3>(
      ranks_.stage, {peak, is_stale ? 1 : 0, ended_minimal && !all_minimal ? 1 : 0},
      "the memory budget: the peak");
  is_minimal_ = profile_next != 0;
  StepSummary review{most};
  if (replan != 0) make_plan(review);
  return review;
}

void Planner::remember(MemoryProfile profile) {
  std::erase_if(profiles_, [&](const MemoryProfile& older) { return profile.covers(older); });
  if (profiles_.size() == kMaxProfiles) profiles_.pop_front();
  profiles_.push_back(std::move(profile));
  known_.clear();
  for (const MemoryProfile& each : profiles_) {
    for (const auto& [region, stats] : each.regions) {
      MemoryProfile::RegionStats& largest = known_.try_emplace(region, stats).first->second;
      const int64_t runs = std::max(largest.runs, stats.runs);
      if (stats.elements > largest.elements) largest = stats;
      largest.runs = runs;
    }
  }
}

std::vector<std::pair<RegionKey, MemoryProfile::RegionStats>> Planner::regions() const {
  std::vector<std::pair<RegionKey, MemoryProfile::RegionStats>> all(known_.begin(), known_.end());
  std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.second.number; });
  return all;
}

/// Returns rank 0's candidates on every rank, since the measured times differ between ranks.
std::vector<KeepCandidate> Planner::share_candidates() const {
  // The time of one recomputation is noisy, so regions of equal sizes get their median.
  std::map<std::tuple<int64_t, int64_t>, std::vector<double>> times;
  for (const auto& [region, stats] : known_)
    times[{stats.elements, stats.bytes}].push_back(stats.recomputations.count());
  for (auto& [sizes, seconds] : times) std::ranges::sort(seconds);
  std::vector<KeepCandidate> candidates;
  for (const auto& [region, stats] : regions()) {
    const std::vector<double>& seconds = times.at({stats.elements, stats.bytes});
    const double median = seconds[(seconds.size() - 1) / 2];
    const bool is_outlier =
        stats.recomputations.count() > 3 * median || 3 * stats.recomputations.count() < median;
    candidates.push_back(
        {region, stats.bytes,
         std::llround(1e9 * (is_outlier ? stats.recomputations.count() : median))});
  }

  const auto share = [&](void* data, size_t bytes) {
    ranks_.stage.broadcast(at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte), 0,
                           {"the memory budget: the regions"});
  };
  size_t count = candidates.size();
  share(&count, sizeof count);
  candidates.resize(count);
  if (count > 0) share(candidates.data(), count * sizeof(KeepCandidate));
  return candidates;
}

void Planner::make_plan(StepSummary& review) {
  const MemoryTimeline timeline = end_to_end(profiles_, known_);
  planned_room_ = room();
  plan_ = choose_plan(timeline, share_candidates(), planned_room_, [&](bool fits) {
    return !is_true_on_any_rank(ranks_.stage, !fits, "the memory budget: a vote");
  });
  const int64_t least = std::max(first_peak_, other_ + std::ranges::max(timeline.peaks));
  const auto most = comm::max_numbers<2>(ranks_.stage, {least, other_ + plan_.peak + reserve_},
                                         "the memory budget: the plan");
  review = {review.peak, true, most[0], most[1]};
}

}  // namespace deepshard::activation
