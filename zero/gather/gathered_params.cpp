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
    make_room(size_of(bucket), -1);
    start(bucket, false);
  }
  prefetch();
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

void GatheredParams::start(size_t bucket, bool background) {
  const Bucket& record = flat_.buckets()[bucket];
  Slot& slot = slots_[bucket];
  slot.shard = record.shard.fetch({0, record.owned.size()}, flat_.device());
  slot.tracked =
      tracker_.track(MemoryKind::weights, MemoryTier::device,
                     size_of(bucket) * static_cast<int64_t>(record.options.dtype().itemsize()));
  started_.insert(bucket);
  live_ += size_of(bucket);
  if (!flat_.sharded()) return;
  slot.full = at::empty({size_of(bucket)}, record.options);
  const auto copy_local_shard = [local = slot.full.slice(0, record.owned.begin, record.owned.end),
                                 shard = slot.shard] { local.copy_(shard->get()); };
  slot.work = flat_.mesh().data().all_gather(
      slot.full, {"gathering parameter " + param_in(bucket).name(), background, copy_local_shard});
}

void GatheredParams::prefetch() {
  const std::span<const size_t> ahead = order_.ahead();
  int64_t distance = 0;
  for (const size_t bucket : ahead.first(std::min(ahead.size(), kMostUsesAhead))) {
    // As in DeepSpeed, the last one may reach beyond the limit, so no parameter is too large.
    if (distance >= config_.prefetch_bucket_size) return;
    if (!started_.contains(bucket) && !slots_[bucket].writable) {
      if (!make_room(size_of(bucket), distance)) return;
      start(bucket, true);
    }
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
