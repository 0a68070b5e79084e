#include <deepshard/common/hash.h>
#include <deepshard/data/sample_order.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace deepshard::data {
namespace {

/// Permutes the numbers of 2 x `half` bits with a Feistel network.
uint64_t permute(uint64_t value, int half, uint64_t key) {
  const uint64_t mask = (uint64_t{1} << half) - 1;
  uint64_t left = value >> half;
  uint64_t right = value & mask;
  for (uint64_t round = 1; round <= 8; ++round) {
    left = std::exchange(right, left ^ (splitmix64(splitmix64(key + round) + right) & mask));
  }
  return left << half | right;
}

}  // namespace

int64_t SampleOrder::operator[](int64_t position) const {
  if (!seed_) return position % samples_;
  const auto count = static_cast<uint64_t>(samples_);
  const int half = std::max(2, (static_cast<int>(std::bit_width(count)) + 1) / 2);
  const uint64_t key = splitmix64(splitmix64(*seed_ + 1) + position / samples_);
  // Repeating a permutation until the result is in range permutes that range.
  uint64_t sample = permute(position % samples_, half, key);
  while (sample >= count) sample = permute(sample, half, key);
  return static_cast<int64_t>(sample);
}

}  // namespace deepshard::data
