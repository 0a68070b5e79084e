#include <deepshard/zero/params/layout.h>

#include <algorithm>
#include <map>

namespace deepshard::zero {
namespace {

int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

}  // namespace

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
