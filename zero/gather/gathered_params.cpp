#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/gathered_params.h>

namespace deepshard::zero {
namespace {

// This bounds the work per operator, however small the parameters are.
constexpr size_t kMostUsesAhead = 256;

std::vector<int64_t> sizes_of(const FlatParams& flat) {
  std::vector<int64_t> sizes;
  sizes.reserve(flat.buckets().size());
  for (const Bucket& bucket : flat.buckets()) sizes.push_back(bucket.layout.size);
  return sizes;
}

}  // namespace

GatheredParams::GatheredParams(const FlatParams& params, ZeroConfig config,
                               device::MemoryTracker tracker)
    : flat_(params),
      config_(std::move(config)),
      tracker_(std::move(tracker)),
      fence_(params.device()),
      order_(sizes_of(params)),
      slots_(params.buckets().size()) {}

const at::Tensor& GatheredParams::open_writable(size_t bucket) {
  drop(bucket);
  Slot& slot = slots_[bucket];
  slot.full = flat_.assemble(bucket, flat_.buckets()[bucket].shard,
                             "with_whole_weights: parameter " + param_in(bucket).name());
  slot.tracked = tracker_.track(MemoryKind::weights, MemoryTier::device,
                                static_cast<int64_t>(slot.full.nbytes()));
  slot.writable = true;
  attach(bucket, slot.full);
  return slot.full;
}

void GatheredParams::close_writable(size_t bucket) {
  detach(bucket);
  slots_[bucket] = {};
}

void GatheredParams::pin(size_t bucket) {
  Slot& slot = slots_[bucket];
  ++slot.users;
  if (slot.writable) return;
  if (flat_.shares_memory()) return attach(bucket, flat_.buckets()[bucket].full);
  // The tensors must be ordinary ones: another thread fills them, and training may reuse them.
  const c10::InferenceMode ordinary_tensors(false);
  const at::NoGradGuard no_grad;
  fence_.take();
  order_.use(bucket);
  if (!started_.contains(bucket)) {
    Fetch fetch = coalesce(bucket, order_.ahead());
    if (fetch.buckets.size() == 1 || !make_room(fetch.elements, fetch.reach)) {
      fetch.buckets.resize(1);
      make_room(size_of(bucket), -1);
    }
    start(fetch.buckets, false);
  }
  prefetch(bucket);
  await(bucket);
  attach(bucket, slot.full);
}

void GatheredParams::unpin(size_t bucket) {
  Slot& slot = slots_[bucket];
  if (--slot.users > 0 || slot.writable || flat_.shares_memory()) return;
  const int64_t distance = order_.distance_to(bucket).value_or(-1);
  // Within the prefetch's reach, it would only be gathered again at once.
  const bool soon = distance >= 0 && distance <= std::max(config_.max_reuse_distance,
                                                          config_.prefetch_bucket_size - 1);
  if (distance != 0 && (!soon || live_ > config_.max_live_parameters)) drop(bucket);
}

void GatheredParams::begin_pass(bool transient) {
  if (transient) before_pass_ = order_.position();
  // Parameters in shared memory cost nothing to attach, so even code that reads raw memory may use
  // them.
  for (size_t bucket = 0; flat_.shares_memory() && bucket < slots_.size(); ++bucket) {
    if (flat_.buckets()[bucket].gathered) attach(bucket, flat_.buckets()[bucket].full);
  }
}

void GatheredParams::end_pass() {
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    slots_[bucket].users = 0;  // an operator may have thrown
    if (!slots_[bucket].writable) detach(bucket);
  }
  if (const auto position = std::exchange(before_pass_, std::nullopt)) order_.return_to(*position);
}

void GatheredParams::end_cycle() {
  order_.end_cycle();
  while (!started_.empty()) drop(*started_.begin());
}

const Param& GatheredParams::param_in(size_t bucket) const {
  return flat_.params()[flat_.buckets()[bucket].layout.members.front().item];
}

bool GatheredParams::are_in_one_layer(size_t a, size_t b) const {
  return flat_.buckets()[a].layer && flat_.buckets()[a].layer == flat_.buckets()[b].layer;
}

/// Adds to `first` the missing buckets of its layer that are expected right after it.
GatheredParams::Fetch GatheredParams::coalesce(size_t first,
                                               std::span<const size_t> following) const {
  Fetch fetch{{first}, size_of(first)};
  for (const size_t bucket : following.first(std::min(following.size(), kMostUsesAhead))) {
    if (!are_in_one_layer(first, bucket)) break;
    if (!started_.contains(bucket) && !slots_[bucket].writable &&
        std::ranges::count(fetch.buckets, bucket) == 0) {
      if (fetch.elements + size_of(bucket) > coalescing_limit(config_)) break;
      fetch.buckets.push_back(bucket);
      fetch.elements += size_of(bucket);
    }
    fetch.reach += size_of(bucket);
  }
  return fetch;
}

void GatheredParams::start(const std::vector<size_t>& buckets, bool background) {
  std::vector<at::Tensor> fulls;
  std::vector<std::pair<at::Tensor, std::shared_ptr<storage::StagedView>>> local_shards;
  for (const size_t bucket : buckets) {
    const Bucket& record = flat_.buckets()[bucket];
    Slot& slot = slots_[bucket];
    slot.shard = record.shard.fetch({0, record.owned.size()}, flat_.device());
    slot.tracked =
        tracker_.track(MemoryKind::weights, MemoryTier::device,
                       size_of(bucket) * static_cast<int64_t>(record.options.dtype().itemsize()));
    started_.insert(bucket);
    live_ += size_of(bucket);
    if (!flat_.sharded()) continue;
    slot.full = fulls.emplace_back(at::empty({size_of(bucket)}, record.options));
    local_shards.emplace_back(slot.full.slice(0, record.owned.begin, record.owned.end), slot.shard);
  }
  if (fulls.empty()) return;
  const auto copy_local_shards = [local_shards] {
    for (const auto& [place, shard] : local_shards) place.copy_(shard->get());
  };
  const Work work = flat_.buckets()[buckets[0]].ranks.shard.all_gather_coalesced(
      fulls, {.label = "gathering parameter " + flat_.describe(buckets),
              .background = background,
              .prepare = copy_local_shards,
              .second_stream = true});
  for (const size_t bucket : buckets) slots_[bucket].work = work;
}

void GatheredParams::prefetch(size_t in_use) {
  const std::span<const size_t> ahead = order_.ahead();
  int64_t distance = 0;
  // The prefetch size counts from the end of the layer in use, so that all of that layer's compute
  // overlaps with gathering the next.
  int64_t rest_of_layer = 0;
  for (size_t i = 0; i < std::min(ahead.size(), kMostUsesAhead); ++i) {
    const size_t bucket = ahead[i];
    // As in DeepSpeed, the last one may reach beyond the limit, so no parameter is too large.
    if (distance - rest_of_layer >= config_.prefetch_bucket_size) return;
    if (!started_.contains(bucket) && !slots_[bucket].writable) {
      const Fetch fetch = coalesce(bucket, ahead.subspan(i + 1));
      if (!make_room(fetch.elements, distance + fetch.reach)) return;
      start(fetch.buckets, true);
    }
    if (distance == rest_of_layer && are_in_one_layer(in_use, bucket))
      rest_of_layer += size_of(bucket);
    distance += size_of(bucket);
  }
}

/// Drops parameters that are not in use and are needed later than `distance`, the latest first.
/// Returns whether that has made room for `elements`.
bool GatheredParams::make_room(int64_t elements, int64_t distance) {
  while (live_ > config_.max_live_parameters - elements) {
    std::optional<size_t> victim;
    int64_t farthest = distance;
    for (const size_t bucket : started_) {
      if (slots_[bucket].users > 0) continue;
      const int64_t next_use = order_.distance_to(bucket).value_or(INT64_MAX);
      if (next_use <= farthest) continue;
      farthest = next_use;
      victim = bucket;
    }
    if (!victim) return false;
    drop(*victim);
  }
  return true;
}

void GatheredParams::await(size_t bucket) {
  Slot& slot = slots_[bucket];
  if (slot.work) slot.work->wait();
  if (slot.shard && !slot.full.defined()) slot.full = slot.shard->get();
  slot.work.reset();
  slot.shard.reset();
}

void GatheredParams::attach(size_t bucket, const at::Tensor& full) {
  if (std::exchange(slots_[bucket].attached, true)) return;
  const Param& param = param_in(bucket);
  torch_ext::rebind_storage(param.place.storage(),
                            full.slice(0, param.range.begin, param.range.end));
}

void GatheredParams::detach(size_t bucket) {
  if (!std::exchange(slots_[bucket].attached, false)) return;
  torch_ext::free_storage(param_in(bucket).place.storage(),
                          sharded_param_message(param_in(bucket)));
}

void GatheredParams::drop(size_t bucket) {
  await(bucket);
  detach(bucket);
  if (started_.erase(bucket) > 0) live_ -= size_of(bucket);
  slots_[bucket] = {};
}

}  // namespace deepshard::zero
