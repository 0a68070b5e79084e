#include <deepshard/common/fail.h>
#include <deepshard/parallel/pipeline/balance.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace deepshard::pipeline {
namespace {

/// Returns the sum of the costs before each layer, as integers so that equal stages compare equal.
std::vector<int64_t> running_totals(std::span<const double> costs) {
  constexpr int kBits = 36;
  int exponent = 0;
  std::frexp(std::ranges::max(costs), &exponent);
  std::vector<int64_t> totals{0};
  for (const double cost : costs)
    totals.push_back(totals.back() + std::llround(std::ldexp(cost, kBits - exponent)));
  if (totals.back() == 0) std::iota(totals.begin(), totals.end(), 0);
  return totals;
}

int64_t lowest_limit(const std::vector<int64_t>& totals, int stages) {
  int64_t low = 0;
  for (int64_t high = totals.back(); low < high;) {
    const int64_t limit = std::midpoint(low, high);
    auto reached = totals.begin();
    for (int stage = 0; stage < stages; ++stage)
      reached = std::upper_bound(reached, totals.end(), *reached + limit) - 1;
    if (reached + 1 == totals.end()) {
      high = limit;
    } else {
      low = limit + 1;
    }
  }
  return low;
}

}  // namespace

std::vector<int64_t> balance_by(std::span<const double> costs, int stages) {
  const std::vector<int64_t> totals = running_totals(costs);
  const int64_t limit = lowest_limit(totals, stages);
  // For each number of stages and of layers, `best` holds the least sum of squared costs, and the
  // length of the last stage that achieves it.
  using Best = std::pair<double, int64_t>;
  std::vector best(stages + 1, std::vector(totals.size(), Best(INFINITY, 0)));
  best[0][0].first = 0;
  for (int stage = 1; stage <= stages; ++stage) {
    for (int64_t end = 1; end < std::ssize(totals); ++end) {
      for (int64_t begin = end - 1; begin >= 0 && totals[end] - totals[begin] <= limit; --begin) {
        const auto cost = static_cast<double>(totals[end] - totals[begin]);
        best[stage][end] =
            std::min(best[stage][end], {best[stage - 1][begin].first + cost * cost, end - begin});
      }
    }
  }
  std::vector<int64_t> lengths(stages);
  int64_t end = std::ssize(costs);
  for (int stage = stages; stage > 0; --stage) end -= lengths[stage - 1] = best[stage][end].second;
  return lengths;
}

void require_fit(std::span<const int64_t> given, int64_t layers, int stages) {
  if (layers < stages)
    fail("the pipeline has {} layers, too few for {} stages; lower pipeline.stages", layers,
         stages);
  const int64_t sum = std::reduce(given.begin(), given.end());
  if (!given.empty() && sum != layers)
    fail("deepshard.pipeline.balance adds up to {}, but the pipeline has {} layers", sum, layers);
}

}  // namespace deepshard::pipeline
