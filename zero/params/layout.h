#pragma once

#include <deepshard/common/range.h>
#include <deepshard/config_schemas/config.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

// Parameters lie side by side in buckets, and each bucket is cut into one equal chunk per rank.
// Parameters, gradients and optimizer state all follow this one layout.
namespace deepshard::zero {

/// Parameters and chunks start at multiples of this many elements. The gaps hold zeros.
inline constexpr int64_t kAlignment = 32;

/// Returns among how many of the data-parallel ranks the state is sharded.
int64_t shard_group_size(const ZeroConfig& config, int64_t data_ranks);

/// Returns the most elements of a bucket. It caps the config's sizes, which are often 5e8: larger
/// buckets are no faster, leave less to overlap, and stage 2 must hold them.
int64_t bucket_limit(const ZeroConfig& config, bool for_gpus, int64_t shard_ranks);

/// Returns the most elements that stage 3 gathers or reduces in one call on a GPU. Two such calls
/// fit the live limit, so the next one can be prefetched.
inline int64_t coalescing_limit(const ZeroConfig& config) { return config.max_live_parameters / 2; }

/// Returns the name of the layer that a parameter belongs to: its name up to the first index, as in
/// "model.layers.7", or else that of its module. A parameter of the model itself is a layer of its
/// own.
std::string_view layer_of(std::string_view param);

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
