#include <ATen/ops/from_blob.h>
#include <deepshard/activation/budget/planner.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/device/operator_watch.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

// The first update makes what lasts, and warms the libraries up. The second is like the rest.
constexpr int kFirstUpdates = 2;
constexpr size_t kMostSurveys = 8;

template <size_t Count>
std::array<int64_t, Count> most_of(const Group& group, std::array<int64_t, Count> mine,
                                   const std::string& label) {
  if (group.size() == 1) return mine;
  const std::vector<int64_t> all = comm::gather_numbers(group, mine, label);
  for (size_t i = 0; i < all.size(); ++i) mine[i % Count] = std::max(mine[i % Count], all[i]);
  return mine;
}

bool holds_anywhere(const Group& group, bool mine, const std::string& label) {
  return most_of<1>(group, {mine ? 1 : 0}, label)[0] != 0;
}

Timeline end_to_end(const std::deque<Survey>& surveys) {
  Timeline all;
  for (const Survey& survey : surveys) {
    for (Stay stay : survey.timeline.stays) {
      stay.first += all.peaks.size();
      stay.end += all.peaks.size();
      all.stays.push_back(stay);
    }
    all.peaks.insert(all.peaks.end(), survey.timeline.peaks.begin(), survey.timeline.peaks.end());
  }
  return all;
}

}  // namespace

Planner::Planner(int64_t budget, c10::Device where, bool offloads, Ranks ranks)
    : budget_(budget),
      where_(where),
      offloads_(offloads),
      ranks_(std::move(ranks)),
      gauge_(std::make_shared<device::Gauge>(where, budget)) {}

/// For what a survey cannot foresee, such as the holes between kept tensors.
int64_t Planner::margin() const { return budget_ / 40; }

/// For the tensors.
int64_t Planner::room() const { return budget_ - margin() - other_ - reserve_; }

void Planner::begin_pass() {
  constexpr int64_t kLibraries = int64_t{64} << 20;  // which load their code on first use
  if (!surveyor_)
    surveyor_ =
        std::make_shared<Surveyor>(gauge_, where_, margin() / 2 + (updates_ == 0 ? kLibraries : 0));
}

Planner::Choice Planner::choose(int64_t number, const std::string& name, int64_t elements) {
  begin_pass();
  const RegionKey region = device::mix(number, std::hash<std::string>()(name));
  const auto known = known_.find(region);
  is_novel_ = holds_anywhere(
      ranks_.lockstep, is_novel_ || known == known_.end() || elements > known->second.elements,
      "the memory budget: a region's mode");
  const Mode mode = is_novel_ ? Mode::offload : plan_.mode_of(region);
  if (mode == Mode::keep || (mode == Mode::recompute && offloads_)) return {mode, nullptr};
  return {mode, surveyor_->enter(region, {number, name, elements}, is_novel_)};
}

Planner::Review Planner::end_update(bool typical) {
  begin_pass();
  Survey survey = std::exchange(surveyor_, nullptr)->finish();
  const bool was_novel = std::exchange(is_novel_, false);
  if (!typical) return {};

  const int64_t peak = survey.peak();
  other_ = survey.other;
  bool is_stale = false;
  if (updates_ == 0) {
    first_peak_ = peak;
  } else if (was_novel || updates_ < kFirstUpdates) {
    remember(std::move(survey));
    is_stale = true;
  } else if (peak > budget_ - margin() / 4) {
    reserve_ = std::max(reserve_, peak - other_ - plan_.peak);
    is_stale = room() < planned_room_;
  }
  updates_ = std::min(updates_ + 1, kFirstUpdates);

  const auto [most, replan] =
      most_of<2>(ranks_.stage, {peak, is_stale ? 1 : 0}, "the memory budget: the peak");
  Review review{most};
  if (replan != 0) make_plan(review);
  return review;
}

void Planner::remember(Survey survey) {
  std::erase_if(surveys_, [&](const Survey& older) { return survey.covers(older); });
  if (surveys_.size() == kMostSurveys) surveys_.pop_front();
  surveys_.push_back(std::move(survey));
  known_.clear();
  for (const Survey& each : surveys_) {
    for (const auto& [region, subject] : each.subjects) {
      Survey::Subject& largest = known_.try_emplace(region, subject).first->second;
      if (subject.elements > largest.elements) largest = subject;
    }
  }
}

std::vector<std::pair<RegionKey, Survey::Subject>> Planner::subjects() const {
  std::vector<std::pair<RegionKey, Survey::Subject>> all(known_.begin(), known_.end());
  std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.second.number; });
  return all;
}

/// Rank 0's, since times differ by rank.
std::vector<Offer> Planner::share_offers() const {
  // One replay's time is noisy, so regions that look alike get their median.
  std::map<std::tuple<int64_t, int64_t>, std::vector<double>> times;
  for (const auto& [region, subject] : known_)
    times[{subject.elements, subject.bytes}].push_back(subject.replays.count());
  for (auto& [looks, seconds] : times) std::ranges::sort(seconds);
  std::vector<Offer> offers;
  for (const auto& [region, subject] : subjects()) {
    const std::vector<double>& seconds = times.at({subject.elements, subject.bytes});
    const double median = seconds[(seconds.size() - 1) / 2];
    const bool is_apart =
        subject.replays.count() > 3 * median || 3 * subject.replays.count() < median;
    offers.push_back(
        {region, subject.bytes, std::llround(1e9 * (is_apart ? subject.replays.count() : median))});
  }

  const auto share = [&](void* data, size_t bytes) {
    ranks_.stage.broadcast(at::from_blob(data, {static_cast<int64_t>(bytes)}, at::kByte), 0,
                           {"the memory budget: the regions"});
  };
  size_t count = offers.size();
  share(&count, sizeof count);
  offers.resize(count);
  if (count > 0) share(offers.data(), count * sizeof(Offer));
  return offers;
}

void Planner::make_plan(Review& review) {
  const Timeline timeline = end_to_end(surveys_);
  planned_room_ = room();
  plan_ = choose_plan(timeline, share_offers(), planned_room_, [&](bool fits) {
    return !holds_anywhere(ranks_.stage, !fits, "the memory budget: a vote");
  });
  const int64_t least = std::max(first_peak_, other_ + std::ranges::max(timeline.peaks));
  const auto most = most_of<2>(ranks_.stage, {least, other_ + plan_.peak + reserve_},
                               "the memory budget: the plan");
  review = {review.peak, true, most[0], most[1]};
}

}  // namespace deepshard::activation
