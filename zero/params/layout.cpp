#include <deepshard/zero/params/layout.h>

#include <algorithm>
#include <map>

namespace deepshard::zero {
namespace {

int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

}  // namespace

int64_t shard_group_size(const ZeroConfig& config, int64_t data_ranks) {
  const int64_t size = config.hpz_partition_size;
  return config.stage > 0 && size > 1 && data_ranks % size == 0 ? size : data_ranks;
}

int64_t bucket_limit(const ZeroConfig& config, bool for_gpus, int64_t shard_ranks) {
  // NCCL's ring reaches its bandwidth only if each rank's chunk is large, so a GPU's buckets grow
  // with the ranks, as Megatron's do.
  const int64_t cap = for_gpus ? std::max<int64_t>(40, shard_ranks) * 1'000'000 : int64_t{4} << 20;
  return std::min({cap, config.reduce_bucket_size,
                   config.stage > 0 ? config.allgather_bucket_size : INT64_MAX});
}

std::string_view layer_of(std::string_view param) {
  size_t begin = 0;
  for (size_t end = 0; (end = param.find('.', begin)) != std::string_view::npos; begin = end + 1) {
    if (param.find_first_not_of("0123456789", begin) == end) return param.substr(0, end);
  }
  const bool is_in_list = param.find_first_not_of("0123456789", begin) == std::string_view::npos;
  return begin == 0 || is_in_list ? param : param.substr(0, begin - 1);
}

Range clip(Range range, Range window) {
  const auto inside = [&](int64_t at) {
    return std::clamp(at, window.begin, window.end) - window.begin;
  };
  return {inside(range.begin), inside(range.end)};
}

std::vector<BucketLayout> lay_out(std::span<const Item> items, int ranks, int64_t limit) {
  std::vector<BucketLayout> buckets;
  std::map<int, size_t> filling;  // by kind
  for (size_t i = items.size(); i-- > 0;) {
    const auto open = filling.find(items[i].kind);
    if (open == filling.end() || buckets[open->second].size + items[i].size > limit) {
      filling[items[i].kind] = buckets.size();
      buckets.emplace_back();
    }
    BucketLayout& bucket = buckets[filling[items[i].kind]];
    bucket.members.push_back({i, {bucket.size, bucket.size + items[i].size}});
    bucket.size = round_up(bucket.size + items[i].size, kAlignment);
  }
  for (BucketLayout& bucket : buckets) bucket.size = round_up(bucket.size, kAlignment * ranks);
  return buckets;
}

}  // namespace deepshard::zero
