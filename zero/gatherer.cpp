#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/storages.h>
#include <deepshard/zero/gather_scope.h>
#include <deepshard/zero/gatherer.h>
#include <deepshard/zero/replicas.h>

namespace deepshard::zero {
namespace {

// Bounds the work per operator, however small the weights are.
constexpr size_t kMostUsesAhead = 256;

std::vector<int64_t> sizes_of(const FlatWeights& flat) {
  std::vector<int64_t> sizes;
  sizes.reserve(flat.buckets().size());
  for (const Bucket& bucket : flat.buckets()) sizes.push_back(bucket.layout.size);
  return sizes;
}

}  // namespace

Gatherer::Gatherer(const FlatWeights& weights, ZeroConfig config, device::Ledger ledger)
    : flat_(weights),
      config_(std::move(config)),
      ledger_(std::move(ledger)),
      relay_(weights.device()),
      order_(sizes_of(weights)),
      slots_(weights.buckets().size()) {
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    if (flat_.buckets()[bucket].gathered)
      GatherScope::enrol(weight_in(bucket).place.storage(), *this, bucket);
  }
}

Gatherer::~Gatherer() {
  GatherScope::withdraw(*this);
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].gathered) continue;
    device::withhold(weight_in(bucket).place.storage(),
                     fmt::format("The weight {} was sharded by ZeRO stage 3, and its engine is "
                                 "gone. Copy what you need first, in Engine::with_whole_weights.",
                                 weight_in(bucket).name()));
  }
}

void Gatherer::acquire(size_t bucket, bool written) {
  const std::scoped_lock lock(mutex_);
  Slot& slot = slots_[bucket];
  if (written && !slot.writable) {
    fail(
        "weight {} is sharded by ZeRO stage 3, and cannot be edited in a pass; edit it in "
        "Engine::with_whole_weights, or keep it whole with stage3_param_persistence_threshold",
        weight_in(bucket).name());
  }
  ++slot.users;
  if (slot.writable) return;
  if (flat_.shares_memory()) return attach(bucket, flat_.buckets()[bucket].whole);
  const c10::InferenceMode ordinary_tensors(
      false);  // another thread fills them, and training may reuse them
  const at::NoGradGuard no_grad;
  relay_.take();
  order_.use(bucket);
  if (!started_.contains(bucket)) {
    make_room(size_of(bucket), -1);
    start(bucket, false);
  }
  prefetch();
  await(bucket);
  attach(bucket, slot.whole);
}

void Gatherer::release(size_t bucket) {
  const std::scoped_lock lock(mutex_);
  Slot& slot = slots_[bucket];
  if (--slot.users > 0 || slot.writable || flat_.shares_memory()) return;
  const int64_t distance = order_.distance_to(bucket).value_or(-1);
  // Within the prefetch's reach, it would only be gathered again at once.
  const bool soon =
      distance >= 0 && distance <= std::max(config_.max_reuse_distance,
                                            config_.prefetch_bucket_size - size_of(bucket));
  if (distance != 0 && (!soon || live_ > config_.max_live_parameters)) drop(bucket);
}

void Gatherer::begin_pass(bool transient) {
  const std::scoped_lock lock(mutex_);
  if (transient) before_pass_ = order_.position();
  // Shared weights cost nothing, so even code that reads raw memory may have them.
  for (size_t bucket = 0; flat_.shares_memory() && bucket < slots_.size(); ++bucket) {
    if (flat_.buckets()[bucket].gathered) attach(bucket, flat_.buckets()[bucket].whole);
  }
}

void Gatherer::end_pass() {
  const std::scoped_lock lock(mutex_);
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    slots_[bucket].users = 0;  // an operator may have thrown
    if (!slots_[bucket].writable) detach(bucket);
  }
  if (const auto position = std::exchange(before_pass_, std::nullopt)) order_.return_to(*position);
}

void Gatherer::end_cycle() {
  const std::scoped_lock lock(mutex_);
  order_.end_cycle();
  while (!started_.empty()) drop(*started_.begin());
}

void Gatherer::with_whole(std::span<const size_t> buckets, bool keep_edits,
                          const std::function<void()>& work) {
  std::vector<size_t> opened;
  ++scopes_;
  const auto close = c10::make_scope_exit([&] {
    const std::scoped_lock lock(mutex_);
    --scopes_;
    for (const size_t bucket : opened) {
      detach(bucket);
      slots_[bucket] = {};
    }
  });
  for (const size_t bucket : buckets) {
    const std::scoped_lock lock(mutex_);
    const device::Unwatched unwatched;
    const Bucket& record = flat_.buckets()[bucket];
    Slot& slot = slots_[bucket];
    if (!record.gathered || slot.writable) continue;
    drop(bucket);
    opened.push_back(bucket);
    slot.whole = flat_.assemble(bucket, record.shard,
                                "with_whole_weights: weight " + weight_in(bucket).name());
    slot.claim = ledger_.claim(MemoryKind::weights, MemoryTier::device,
                               static_cast<int64_t>(slot.whole.nbytes()));
    slot.writable = true;
    attach(bucket, slot.whole);
  }
  work();
  if (!keep_edits || opened.empty()) return;

  const device::Unwatched unwatched;
  const Mesh& mesh = flat_.mesh();
  std::vector<Replica> replicas;
  replicas.reserve(opened.size());
  for (const size_t bucket : opened)
    replicas.emplace_back(weight_in(bucket).name(), slots_[bucket].whole);
  require_equal(replicas, mesh.data(), mesh.stage(),
                "was edited differently on different ranks; make the same edit on all");
  for (const size_t bucket : opened) {
    const Bucket& record = flat_.buckets()[bucket];
    record.shard.write(slots_[bucket].whole.slice(0, record.owned.begin, record.owned.end));
  }
  if (flat_.shares_memory()) mesh.data().barrier("the end of with_whole_weights");
}

const Weight& Gatherer::weight_in(size_t bucket) const {
  return flat_.weights()[flat_.buckets()[bucket].layout.members.front().item];
}

void Gatherer::start(size_t bucket, bool background) {
  const Bucket& record = flat_.buckets()[bucket];
  Slot& slot = slots_[bucket];
  slot.shard = record.shard.borrow({0, record.owned.size()}, flat_.device());
  slot.claim =
      ledger_.claim(MemoryKind::weights, MemoryTier::device,
                    size_of(bucket) * static_cast<int64_t>(record.options.dtype().itemsize()));
  started_.insert(bucket);
  live_ += size_of(bucket);
  if (!flat_.sharded()) return;
  slot.whole = at::empty({size_of(bucket)}, record.options);
  const auto bring_own = [own = slot.whole.slice(0, record.owned.begin, record.owned.end),
                          shard = slot.shard] { own.copy_(shard->get()); };
  slot.work = flat_.mesh().data().all_gather(
      slot.whole, {"gathering weight " + weight_in(bucket).name(), background, bring_own});
}

void Gatherer::prefetch() {
  const std::span<const size_t> ahead = order_.ahead();
  int64_t distance = 0;
  for (const size_t bucket : ahead.first(std::min(ahead.size(), kMostUsesAhead))) {
    if (distance + size_of(bucket) > config_.prefetch_bucket_size) return;
    if (!started_.contains(bucket) && !slots_[bucket].writable) {
      if (!make_room(size_of(bucket), distance)) return;
      start(bucket, true);
    }
    distance += size_of(bucket);
  }
}

/// Drops idle weights that are needed later than `distance`, the latest first.
bool Gatherer::make_room(int64_t elements, int64_t distance) {
  while (live_ > config_.max_live_parameters - elements) {
    std::optional<size_t> victim;
    int64_t farthest = distance;
    for (const size_t bucket : started_) {
      if (slots_[bucket].users > 0) continue;
      const int64_t own = order_.distance_to(bucket).value_or(INT64_MAX);
      if (own <= farthest) continue;
      farthest = own;
      victim = bucket;
    }
    if (!victim) return false;
    drop(*victim);
  }
  return true;
}

void Gatherer::await(size_t bucket) {
  Slot& slot = slots_[bucket];
  if (slot.work) slot.work->wait();
  if (slot.shard && !slot.whole.defined()) slot.whole = slot.shard->get();
  slot.work.reset();
  slot.shard.reset();
}

void Gatherer::attach(size_t bucket, const at::Tensor& whole) {
  if (std::exchange(slots_[bucket].attached, true)) return;
  const Weight& weight = weight_in(bucket);
  device::point_at(weight.place.storage(), whole.slice(0, weight.range.begin, weight.range.end));
}

void Gatherer::detach(size_t bucket) {
  if (!std::exchange(slots_[bucket].attached, false)) return;
  device::withhold(weight_in(bucket).place.storage(), sharded_weight_message(weight_in(bucket)));
}

void Gatherer::drop(size_t bucket) {
  await(bucket);
  detach(bucket);
  if (started_.erase(bucket) > 0) live_ -= size_of(bucket);
  slots_[bucket] = {};
}

}  // namespace deepshard::zero
