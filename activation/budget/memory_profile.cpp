#include <deepshard/activation/budget/memory_profile.h>
#include <deepshard/device/streams.h>

#include <algorithm>

namespace deepshard::activation {

int64_t MemoryProfile::peak() const { return most.other + most.tensors; }

bool MemoryProfile::covers(const MemoryProfile& older) const {
  return std::ranges::all_of(older.regions, [&](const auto& old) {
    const auto found = regions.find(old.first);
    return found != regions.end() && found->second.elements >= old.second.elements &&
           found->second.runs >= old.second.runs;
  });
}

MemoryProfiler::MemoryProfiler(std::shared_ptr<device::MemoryProbe> probe, c10::Device where,
                               int64_t spare)
    : probe_(std::move(probe)), where_(where), spare_(spare) {
  probe_->read(spare_);  // discards the peaks from before training
}

std::unique_ptr<MemoryProfiler::Entry> MemoryProfiler::enter(
    RegionKey region, const MemoryProfile::RegionStats& stats, bool timed) {
  const std::scoped_lock lock(mutex_);
  MemoryProfile::RegionStats& known = profile_.regions.try_emplace(region, stats).first->second;
  known.elements = std::max(known.elements, stats.elements);
  ++known.runs;
  return std::unique_ptr<Entry>(new Entry(shared_from_this(), region, timed));
}

void MemoryProfiler::mark() {
  const std::scoped_lock lock(mutex_);
  end_interval();
}

MemoryProfile MemoryProfiler::finish() {
  const std::scoped_lock lock(mutex_);
  end_interval();
  probe_.reset();
  for (RegionLifetime& lifetime : profile_.timeline.lifetimes)
    lifetime.end = std::min(lifetime.end, profile_.timeline.peaks.size());
  return std::move(profile_);
}

void MemoryProfiler::end_interval() {
  const device::MemoryProbe::Reading reading = probe_->read(spare_);
  profile_.timeline.peaks.push_back(reading.tensors);
  profile_.most.include(reading);
}

MemoryProfiler::Entry::Entry(std::shared_ptr<MemoryProfiler> profiler, RegionKey region, bool timed)
    : profiler_(std::move(profiler)), region_(region), timed_(timed) {}

MemoryProfiler::Entry::~Entry() {
  try {
    end_lifetime();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it then lasts all the step
  }
}

void MemoryProfiler::Entry::begin_lifetime(int64_t to_recompute, int64_t to_keep) {
  const std::scoped_lock lock(profiler_->mutex_);
  if (!profiler_->probe_) return;
  profiler_->end_interval();
  MemoryProfile& profile = profiler_->profile_;
  lifetime_ = profile.timeline.lifetimes.size();
  profile.timeline.lifetimes.push_back(
      {region_, profile.timeline.peaks.size(), SIZE_MAX, to_recompute, to_keep});
  int64_t& most = profile.regions.at(region_).bytes;
  most = std::max(most, to_keep);
}

void MemoryProfiler::Entry::end_lifetime() {
  const std::scoped_lock lock(profiler_->mutex_);
  const std::optional<size_t> lifetime = std::exchange(lifetime_, std::nullopt);
  if (!lifetime || !profiler_->probe_) return;
  profiler_->end_interval();
  MemoryTimeline& timeline = profiler_->profile_.timeline;
  timeline.lifetimes[*lifetime].end = timeline.peaks.size();
}

void MemoryProfiler::Entry::begin_recompute(bool keeps_graph) {
  if (!keeps_graph) end_lifetime();
  if (timed_) device::synchronize(profiler_->where_);
  start_ = std::chrono::steady_clock::now();
}

void MemoryProfiler::Entry::end_recompute() {
  if (timed_) device::synchronize(profiler_->where_);
  const std::scoped_lock lock(profiler_->mutex_);
  if (profiler_->probe_)
    profiler_->profile_.regions.at(region_).recomputations +=
        std::chrono::steady_clock::now() - start_;
}

}  // namespace deepshard::activation
