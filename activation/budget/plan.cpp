#include <deepshard/activation/budget/plan.h>

#include <algorithm>

namespace deepshard::activation {
namespace {

/// Takes the offers in order, each if it still fits.
Plan take_in_order(const Timeline& timeline, std::span<const Offer> offers, int64_t room,
                   const Vote& unanimous) {
  std::map<RegionKey, std::vector<const Stay*>> stays;
  for (const Stay& stay : timeline.stays) stays[stay.region].push_back(&stay);
  std::vector<int64_t> peaks = timeline.peaks;
  Plan plan;
  for (const Mode mode : {Mode::keep, Mode::recompute}) {
    for (const Offer& offer : offers) {
      if (plan.modes.contains(offer.region)) continue;
      const auto add = [&](int sign) {
        bool fits = true;
        for (const Stay* stay : stays[offer.region]) {
          const int64_t bytes = mode == Mode::keep ? stay->to_keep : stay->to_recompute;
          for (size_t at = stay->first; bytes > 0 && at < stay->end; ++at) {
            peaks[at] += sign * bytes;
            fits = fits && peaks[at] <= room;
          }
        }
        return fits;
      };
      if (unanimous(add(1))) {
        plan.modes[offer.region] = mode;
        if (mode == Mode::keep) plan.nanoseconds += offer.nanoseconds;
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

Plan choose_plan(const Timeline& timeline, std::span<const Offer> offers, int64_t room,
                 const Vote& unanimous) {
  const auto by = [&](const auto& worth) {
    std::vector<Offer> order(offers.rbegin(), offers.rend());
    std::ranges::stable_sort(order, std::greater(), worth);
    return take_in_order(timeline, order, room, unanimous);
  };
  // Either order alone can be far from the best: small bargains may crowd out one large saving.
  Plan dense = by([](const Offer& offer) {
    return static_cast<double>(offer.nanoseconds) / static_cast<double>(offer.bytes + 1);
  });
  Plan large = by(&Offer::nanoseconds);
  return large.nanoseconds > dense.nanoseconds ? std::move(large) : std::move(dense);
}

}  // namespace deepshard::activation
