#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/comm/failure.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/device/geometry.h>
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
      slots_(weights.buckets().size()),
      is_collective_(weights.sharded() && !weights.shares_memory() &&
                     std::ranges::any_of(weights.buckets(), &Bucket::gathered)) {
  comm::advise_on_mismatch(
      "gathering weight ",
      "If ranks use different parts of a module, such as its experts, name that module in "
      "zero_optimization.leaf_module, and stage 3 gathers it as a unit");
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

void Gatherer::acquire(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  if (!negotiates_) {
    for (const size_t bucket : buckets) pin(bucket);
    return;
  }
  const auto is_whole = [&](size_t bucket) {
    return held_.contains(bucket) || is_writable(bucket);
  };
  if (!std::ranges::all_of(buckets, is_whole)) negotiate(buckets);
}

void Gatherer::release(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  if (negotiates_) return;
  for (const size_t bucket : buckets) unpin(bucket);
}

void Gatherer::edit(size_t bucket, const std::function<void()>& work) {
  if (flat_.tensors()[flat_.buckets()[bucket].layout.members.front().item].requires_grad()) {
    fail(
        "weight {} is sharded by ZeRO stage 3, and cannot be edited in a pass unless it is frozen; "
        "edit it in Engine::with_whole_weights, or keep it whole with "
        "stage3_param_persistence_threshold",
        weight_in(bucket).name());
  }
  if (before_edit_) before_edit_();
  changed_.insert(bucket);
  with_whole({&bucket, 1}, true, work);
}

void Gatherer::set_leaf_modules(const std::vector<std::vector<size_t>>& modules) {
  for (const std::vector<size_t>& buckets : modules) {
    for (const size_t bucket : buckets) leaf_module_[bucket] = buckets;
    start_negotiating();
  }
}

void Gatherer::finish_pass() {
  const std::scoped_lock lock(mutex_);
  // A rank may have skipped all leaf modules, but not a recurrent layer.
  if (!negotiates_ || (!has_negotiated_ && reductions_ == nullptr && leaf_module_.empty())) return;
  meet(flat_.mesh().data().size());
  const device::Unwatched unwatched;
  hold_only({});
  has_negotiated_ = false;
}

void Gatherer::meet(int ranks) {
  const std::scoped_lock lock(mutex_);
  if (!negotiates_ || ranks != flat_.mesh().data().size()) return;
  const device::Unwatched unwatched;
  while (negotiate({})) {
  }
}

/// Collective. Returns whether any rank lacks a bucket.
bool Gatherer::negotiate(std::span<const size_t> lacking) {
  constexpr size_t kBits = 63;
  // The number of ready reductions, and then a bit for each bucket.
  std::vector<int64_t> mine(2 + slots_.size() / kBits);
  mine[0] = reductions_ != nullptr ? static_cast<int64_t>(reductions_->ready()) : 0;
  const auto ask_for = [&](size_t bucket) {
    mine[1 + bucket / kBits] |= int64_t{1} << bucket % kBits;
  };
  for (const size_t bucket : lacking) {
    ask_for(bucket);
    if (const auto found = leaf_module_.find(bucket); found != leaf_module_.end())
      std::ranges::for_each(found->second, ask_for);
  }
  has_negotiated_ = true;
  const std::vector<int64_t> all =
      comm::gather_numbers(flat_.mesh().data(), mine, "agreeing on the next weights to gather");
  for (size_t i = 0; i < all.size(); ++i) {
    int64_t& agreed = mine[i % mine.size()];
    agreed = i % mine.size() == 0 ? std::min(agreed, all[i]) : agreed | all[i];
  }
  if (reductions_ != nullptr) reductions_->launch_first(mine[0]);

  std::set<size_t> wanted;
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    if ((mine[1 + bucket / kBits] >> bucket % kBits & 1) != 0 && !is_writable(bucket))
      wanted.insert(bucket);
  }
  // The ranks may meet within an operator, which still needs its weights.
  if (!wanted.empty()) hold_only(wanted);
  return !wanted.empty();
}

void Gatherer::hold_only(const std::set<size_t>& buckets) {
  const std::set<size_t> before = std::exchange(held_, buckets);
  for (const size_t bucket : before) {
    if (!buckets.contains(bucket)) unpin(bucket);
  }
  for (const size_t bucket : buckets) {
    if (!before.contains(bucket)) pin(bucket);
  }
}

void Gatherer::pin(size_t bucket) {
  Slot& slot = slots_[bucket];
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

void Gatherer::unpin(size_t bucket) {
  Slot& slot = slots_[bucket];
  if (--slot.users > 0 || slot.writable || flat_.shares_memory()) return;
  const int64_t distance = order_.distance_to(bucket).value_or(-1);
  // Within the prefetch's reach, it would only be gathered again at once.
  const bool soon = distance >= 0 && distance <= std::max(config_.max_reuse_distance,
                                                          config_.prefetch_bucket_size - 1);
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
  held_.clear();
  has_negotiated_ = false;
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    slots_[bucket].users = 0;  // an operator may have thrown
    if (!slots_[bucket].writable) detach(bucket);
  }
  if (const auto position = std::exchange(before_pass_, std::nullopt)) order_.return_to(*position);
}

void Gatherer::end_cycle() {
  const std::scoped_lock lock(mutex_);
  order_.end_cycle();
  held_.clear();
  while (!started_.empty()) drop(*started_.begin());
}

void Gatherer::with_whole(std::span<const size_t> buckets, bool keep_edits,
                          const std::function<void()>& work) {
  std::vector<size_t> opened;
  std::vector<at::Tensor> fingerprints;  // of those whose changes FrozenWeights asks for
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
    held_.erase(bucket);
    drop(bucket);
    opened.push_back(bucket);
    slot.whole = flat_.assemble(bucket, record.shard,
                                "with_whole_weights: weight " + weight_in(bucket).name());
    slot.claim = ledger_.claim(MemoryKind::weights, MemoryTier::device,
                               static_cast<int64_t>(slot.whole.nbytes()));
    slot.writable = true;
    attach(bucket, slot.whole);
    const bool is_followed =
        keep_edits && slot.whole.element_size() == 2 && !changed_.contains(bucket);
    fingerprints.push_back(is_followed ? Replica("", slot.whole).fingerprint : at::Tensor());
  }
  work();
  if (!keep_edits || opened.empty()) return;

  const device::Unwatched unwatched;
  const Mesh& mesh = flat_.mesh();
  std::vector<Replica> replicas;
  replicas.reserve(opened.size());
  for (const size_t bucket : opened)
    replicas.emplace_back(weight_in(bucket).name(), slots_[bucket].whole);
  require_equal(replicas, mesh.data(), mesh.stage(), kEditedDifferently);
  for (size_t i = 0; const size_t bucket : opened) {
    const Bucket& record = flat_.buckets()[bucket];
    if (fingerprints[i].defined() && !fingerprints[i].equal(replicas[i].fingerprint))
      changed_.insert(bucket);
    ++i;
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
    // As in DeepSpeed, the last one may reach beyond the limit, so no weight is too large.
    if (distance >= config_.prefetch_bucket_size) return;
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
