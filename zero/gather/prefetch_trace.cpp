#include <deepshard/zero/gather/prefetch_trace.h>

#include <algorithm>
#include <utility>

namespace deepshard::zero {
namespace {

// A model that only another engine's passes use never ends a cycle.
constexpr size_t kLongestCycle = size_t{1} << 20;

}  // namespace

PrefetchTrace::PrefetchTrace(std::vector<int64_t> sizes)
    : sizes_(std::move(sizes)), places_(sizes_.size()) {}

void PrefetchTrace::use(size_t bucket) {
  if (seen_.size() < kLongestCycle) seen_.push_back(bucket);
  const std::vector<size_t>& places = places_[bucket];
  const auto found = std::ranges::lower_bound(places, next_);
  if (found != places.end()) {
    next_ = *found + 1;
  } else if (!places.empty()) {
    next_ = places.front() + 1;
  }
}

void PrefetchTrace::end_cycle() {
  next_ = 0;
  if (seen_.empty() || seen_ == cycle_) return seen_.clear();
  cycle_ = std::exchange(seen_, {});
  before_.assign(1, 0);
  places_.assign(sizes_.size(), {});
  for (size_t place = 0; place < cycle_.size(); ++place) {
    places_[cycle_[place]].push_back(place);
    before_.push_back(before_.back() + sizes_[cycle_[place]]);
  }
}

std::optional<int64_t> PrefetchTrace::distance_to(size_t bucket) const {
  const auto found = std::ranges::lower_bound(places_[bucket], next_);
  if (found == places_[bucket].end()) return std::nullopt;
  return before_[*found] - before_[next_];
}

void PrefetchTrace::return_to(Position position) {
  next_ = std::min(position.next, cycle_.size());
  seen_.resize(std::min(position.seen, seen_.size()));
}

}  // namespace deepshard::zero
