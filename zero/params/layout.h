#pragma once

#include <deepshard/common/range.h>

#include <cstdint>
#include <span>
#include <vector>

// Parameters lie side by side in buckets, and each bucket is cut into one equal chunk per rank.
// Parameters, gradients and optimizer state all follow this one layout.
namespace deepshard::zero {

/// Parameters and chunks start at multiples of this many elements. The gaps hold zeros.
inline constexpr int64_t kAlignment = 32;

/// This caps the config's bucket sizes, which are often 5e8. Larger buckets are no faster, and
/// stage 2 must hold them.
inline constexpr int64_t kLargestBucket = int64_t{4} << 20;

/// Returns the part of `range` inside `window`, counted from the window's start.
Range clip(Range range, Range window);

struct Item {
  int64_t size;
  int kind;  ///< only items of one kind share a bucket
};

struct Member {
  size_t item;
  Range range;
};

struct BucketLayout {
  std::vector<Member> members;
  int64_t size = 0;

  Range chunk(int rank, int ranks) const {
    return {size / ranks * rank, size / ranks * (rank + 1)};
  }
};

/// Packs items, the last first, into buckets whose members span at most `limit` elements. A larger
/// item gets a bucket of its own.
std::vector<BucketLayout> lay_out(std::span<const Item> items, int ranks, int64_t limit);

}  // namespace deepshard::zero
