#include <deepshard/activation/budget/survey.h>
#include <deepshard/device/streams.h>

#include <algorithm>

namespace deepshard::activation {

int64_t Survey::peak() const { return most.other + most.tensors; }

bool Survey::covers(const Survey& older) const {
  return std::ranges::all_of(older.subjects, [&](const auto& old) {
    const auto found = subjects.find(old.first);
    return found != subjects.end() && found->second.elements >= old.second.elements &&
           found->second.runs >= old.second.runs;
  });
}

Surveyor::Surveyor(std::shared_ptr<device::Gauge> gauge, c10::Device where, int64_t spare)
    : gauge_(std::move(gauge)), where_(where), spare_(spare) {
  gauge_->read(spare_);  // what came before is not training
}

std::unique_ptr<Surveyor::Entry> Surveyor::enter(RegionKey region, const Survey::Subject& subject,
                                                 bool timed) {
  const std::scoped_lock lock(mutex_);
  Survey::Subject& known = survey_.subjects.try_emplace(region, subject).first->second;
  known.elements = std::max(known.elements, subject.elements);
  ++known.runs;
  return std::unique_ptr<Entry>(new Entry(shared_from_this(), region, timed));
}

void Surveyor::mark() {
  const std::scoped_lock lock(mutex_);
  end_stretch();
}

Survey Surveyor::finish() {
  const std::scoped_lock lock(mutex_);
  end_stretch();
  gauge_.reset();
  for (Stay& stay : survey_.timeline.stays)
    stay.end = std::min(stay.end, survey_.timeline.peaks.size());
  return std::move(survey_);
}

void Surveyor::end_stretch() {
  const device::Gauge::Reading reading = gauge_->read(spare_);
  survey_.timeline.peaks.push_back(reading.tensors);
  survey_.most.include(reading);
}

Surveyor::Entry::Entry(std::shared_ptr<Surveyor> surveyor, RegionKey region, bool timed)
    : surveyor_(std::move(surveyor)), region_(region), timed_(timed) {}

Surveyor::Entry::~Entry() {
  try {
    end_stay();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stay lasts the update
  }
}

void Surveyor::Entry::begin_stay(int64_t to_recompute, int64_t to_keep) {
  const std::scoped_lock lock(surveyor_->mutex_);
  if (!surveyor_->gauge_) return;
  surveyor_->end_stretch();
  Survey& survey = surveyor_->survey_;
  stay_ = survey.timeline.stays.size();
  survey.timeline.stays.push_back(
      {region_, survey.timeline.peaks.size(), SIZE_MAX, to_recompute, to_keep});
  int64_t& most = survey.subjects.at(region_).bytes;
  most = std::max(most, to_keep);
}

void Surveyor::Entry::end_stay() {
  const std::scoped_lock lock(surveyor_->mutex_);
  const std::optional<size_t> stay = std::exchange(stay_, std::nullopt);
  if (!stay || !surveyor_->gauge_) return;
  surveyor_->end_stretch();
  Timeline& timeline = surveyor_->survey_.timeline;
  timeline.stays[*stay].end = timeline.peaks.size();
}

void Surveyor::Entry::begin_replay(bool keeps_graph) {
  if (!keeps_graph) end_stay();
  if (timed_) device::synchronize(surveyor_->where_);
  start_ = std::chrono::steady_clock::now();
}

void Surveyor::Entry::end_replay() {
  if (timed_) device::synchronize(surveyor_->where_);
  const std::scoped_lock lock(surveyor_->mutex_);
  if (surveyor_->gauge_)
    surveyor_->survey_.subjects.at(region_).replays += std::chrono::steady_clock::now() - start_;
}

}  // namespace deepshard::activation
