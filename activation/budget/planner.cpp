#include <ATen/ops/from_blob.h>
#include <deepshard/activation/budget/planner.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/hash.h>
#include <deepshard/torch_ext/dispatch_mode.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

// The first update makes what lasts, and warms the libraries up. The second is like the rest.
constexpr int kFirstUpdates = 2;
constexpr size_t kMostSurveys = 8;

bool holds_anywhere(const Group& group, bool mine, const std::string& label) {
  return group.size() == 1 ? mine : comm::max_numbers<1>(group, {mine ? 1 : 0}, label)[0] != 0;
}

MemoryTimeline end_to_end(const std::deque<MemoryProfile>& profiles,
                          const std::map<RegionKey, MemoryProfile::Subject>& known) {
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

/// For what a survey cannot foresee, such as the holes between kept tensors.
int64_t Planner::margin() const { return budget_ / 40; }

/// For the tensors.
int64_t Planner::room() const { return budget_ - margin() - other_ - reserve_; }

void Planner::begin_pass() {
  constexpr int64_t kLibraries = int64_t{64} << 20;  // which load their code on first use
  if (!profiler_)
    profiler_ = std::make_shared<MemoryProfiler>(probe_, where_,
                                                 margin() / 2 + (updates_ == 0 ? kLibraries : 0));
}

Planner::Choice Planner::choose(int64_t number, const std::string& name, int64_t elements) {
  begin_pass();
  const RegionKey region = mix(number, std::hash<std::string>()(name));
  const auto known = known_.find(region);
  const bool is_novel = known == known_.end() || elements > known->second.elements ||
                        ++runs_[region] > known->second.runs;
  is_lean_ =
      holds_anywhere(ranks_.lockstep, is_lean_ || is_novel, "the memory budget: a region's mode");
  const Mode mode = is_lean_ ? Mode::offload : plan_.mode_of(region);
  if (mode == Mode::offload || (mode == Mode::recompute && !offloads_))
    return {mode, profiler_->enter(region, {number, name, elements}, is_lean_)};
  was_lean_ = false;
  profiler_->mark();
  return {mode, nullptr};
}

Planner::Review Planner::end_update(bool typical) {
  begin_pass();
  MemoryProfile profile = std::exchange(profiler_, nullptr)->finish();
  runs_.clear();
  const bool ended_lean = std::exchange(is_lean_, false);
  const bool all_lean = std::exchange(was_lean_, true);
  if (!typical) {
    device::MemoryProbe::trim_heap();
    return {};
  }

  const int64_t need = profile.peak();
  const int64_t peak = profile.most.record > budget_ ? std::max(need, profile.most.record) : need;
  other_ = profile.most.other;
  bool is_stale = false;
  if (updates_ == 0) {
    first_peak_ = need;
  } else if ((ended_lean && all_lean) || updates_ < kFirstUpdates) {
    remember(std::move(profile));
    reserve_ = 0;
    is_stale = true;
  } else if (!ended_lean && need > budget_ - margin() / 4) {
    reserve_ = std::max(reserve_, need - other_ - plan_.peak);
    is_stale = room() < planned_room_;
  }
  updates_ = std::min(updates_ + 1, kFirstUpdates);

  // What was kept cannot be told from the rest, so an update that turned lean half-way is no
  // survey.
  const auto [most, replan, survey_next] =
      comm::max_numbers<3>(ranks_.stage, {peak, is_stale ? 1 : 0, ended_lean && !all_lean ? 1 : 0},
                           "the memory budget: the peak");
  is_lean_ = survey_next != 0;
  Review review{most};
  if (replan != 0) make_plan(review);
  return review;
}

void Planner::remember(MemoryProfile profile) {
  std::erase_if(profiles_, [&](const MemoryProfile& older) { return profile.covers(older); });
  if (profiles_.size() == kMostSurveys) profiles_.pop_front();
  profiles_.push_back(std::move(profile));
  known_.clear();
  for (const MemoryProfile& each : profiles_) {
    for (const auto& [region, subject] : each.subjects) {
      MemoryProfile::Subject& largest = known_.try_emplace(region, subject).first->second;
      const int64_t runs = std::max(largest.runs, subject.runs);
      if (subject.elements > largest.elements) largest = subject;
      largest.runs = runs;
    }
  }
}

std::vector<std::pair<RegionKey, MemoryProfile::Subject>> Planner::subjects() const {
  std::vector<std::pair<RegionKey, MemoryProfile::Subject>> all(known_.begin(), known_.end());
  std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.second.number; });
  return all;
}

/// Rank 0's, since times differ by rank.
std::vector<KeepCandidate> Planner::share_candidates() const {
  // One replay's time is noisy, so regions that look alike get their median.
  std::map<std::tuple<int64_t, int64_t>, std::vector<double>> times;
  for (const auto& [region, subject] : known_)
    times[{subject.elements, subject.bytes}].push_back(subject.recomputations.count());
  for (auto& [looks, seconds] : times) std::ranges::sort(seconds);
  std::vector<KeepCandidate> candidates;
  for (const auto& [region, subject] : subjects()) {
    const std::vector<double>& seconds = times.at({subject.elements, subject.bytes});
    const double median = seconds[(seconds.size() - 1) / 2];
    const bool is_apart =
        subject.recomputations.count() > 3 * median || 3 * subject.recomputations.count() < median;
    candidates.push_back(
        {region, subject.bytes,
         std::llround(1e9 * (is_apart ? subject.recomputations.count() : median))});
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

void Planner::make_plan(Review& review) {
  const MemoryTimeline timeline = end_to_end(profiles_, known_);
  planned_room_ = room();
  plan_ = choose_plan(timeline, share_candidates(), planned_room_, [&](bool fits) {
    return !holds_anywhere(ranks_.stage, !fits, "the memory budget: a vote");
  });
  const int64_t least = std::max(first_peak_, other_ + std::ranges::max(timeline.peaks));
  const auto most = comm::max_numbers<2>(ranks_.stage, {least, other_ + plan_.peak + reserve_},
                                         "the memory budget: the plan");
  review = {review.peak, true, most[0], most[1]};
}

}  // namespace deepshard::activation
