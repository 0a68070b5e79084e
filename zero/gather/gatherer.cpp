#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/comm/failure.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/gather_guard.h>
#include <deepshard/zero/gather/gatherer.h>
#include <deepshard/zero/params/replicas.h>

namespace deepshard::zero {
namespace {

// Bounds the work per operator, however small the weights are.
constexpr size_t kMostUsesAhead = 256;

std::vector<int64_t> sizes_of(const FlatParams& flat) {
  std::vector<int64_t> sizes;
  sizes.reserve(flat.buckets().size());
  for (const Bucket& bucket : flat.buckets()) sizes.push_back(bucket.layout.size);
  return sizes;
}

}  // namespace

ParamGatherer::ParamGatherer(const FlatParams& params, ZeroConfig config,
                             device::MemoryTracker tracker)
    : flat_(params),
      config_(std::move(config)),
      tracker_(std::move(tracker)),
      fence_(params.device()),
      order_(sizes_of(params)),
      slots_(params.buckets().size()),
      is_collective_(params.sharded() && !params.shares_memory() &&
                     std::ranges::any_of(params.buckets(), &Bucket::gathered)) {
  comm::advise_on_mismatch(
      "gathering weight ",
      "If ranks use different parts of a module, such as its experts, name that module in "
      "zero_optimization.leaf_module, and stage 3 gathers it as a unit");
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    if (flat_.buckets()[bucket].gathered)
      GatherGuard::register_param(param_in(bucket).place.storage(), *this, bucket);
  }
}

ParamGatherer::~ParamGatherer() {
  GatherGuard::unregister(*this);
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].gathered) continue;
    torch_ext::free_storage(
        param_in(bucket).place.storage(),
        fmt::format("The weight {} was sharded by ZeRO stage 3, and its engine is "
                    "gone. Copy what you need first, in Engine::with_whole_weights.",
                    param_in(bucket).name()));
  }
}

void ParamGatherer::acquire(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  if (!negotiates_) {
    for (const size_t bucket : buckets) pin(bucket);
    return;
  }
  const auto is_full = [&](size_t bucket) { return held_.contains(bucket) || is_writable(bucket); };
  if (!std::ranges::all_of(buckets, is_full)) negotiate(buckets);
}

void ParamGatherer::release(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  if (negotiates_) return;
  for (const size_t bucket : buckets) unpin(bucket);
}

void ParamGatherer::edit(size_t bucket, const std::function<void()>& work) {
  if (flat_.tensors()[flat_.buckets()[bucket].layout.members.front().item].requires_grad()) {
    fail(
        "weight {} is sharded by ZeRO stage 3, and cannot be edited in a pass unless it is frozen; "
        "edit it in Engine::with_whole_weights, or keep it whole with "
        "stage3_param_persistence_threshold",
        param_in(bucket).name());
  }
  if (before_edit_) before_edit_();
  changed_.insert(bucket);
  with_full({&bucket, 1}, true, work);
}

void ParamGatherer::set_leaf_modules(const std::vector<std::vector<size_t>>& modules) {
  for (const std::vector<size_t>& buckets : modules) {
    for (const size_t bucket : buckets) leaf_module_[bucket] = buckets;
    start_negotiating();
  }
}

void ParamGatherer::finish_pass() {
  const std::scoped_lock lock(mutex_);
  // A rank may have skipped all leaf modules, but not a recurrent layer.
  if (!negotiates_ || (!has_negotiated_ && reductions_ == nullptr && leaf_module_.empty())) return;
  meet(flat_.mesh().data().size());
  const torch_ext::NoDispatchGuard no_dispatch;
  hold_only({});
  has_negotiated_ = false;
}

void ParamGatherer::meet(int ranks) {
  const std::scoped_lock lock(mutex_);
  if (!negotiates_ || ranks != flat_.mesh().data().size()) return;
  const torch_ext::NoDispatchGuard no_dispatch;
  while (negotiate({})) {
  }
}

/// Collective. Returns whether any rank lacks a bucket.
bool ParamGatherer::negotiate(std::span<const size_t> lacking) {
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

void ParamGatherer::hold_only(const std::set<size_t>& buckets) {
  const std::set<size_t> before = std::exchange(held_, buckets);
  for (const size_t bucket : before) {
    if (!buckets.contains(bucket)) unpin(bucket);
  }
  for (const size_t bucket : buckets) {
    if (!before.contains(bucket)) pin(bucket);
  }
}

void ParamGatherer::pin(size_t bucket) {
  Slot& slot = slots_[bucket];
  ++slot.users;
  if (slot.writable) return;
  if (flat_.shares_memory()) return attach(bucket, flat_.buckets()[bucket].full);
  const c10::InferenceMode ordinary_tensors(
      false);  // another thread fills them, and training may reuse them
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

void ParamGatherer::unpin(size_t bucket) {
  Slot& slot = slots_[bucket];
  if (--slot.users > 0 || slot.writable || flat_.shares_memory()) return;
  const int64_t distance = order_.distance_to(bucket).value_or(-1);
  // Within the prefetch's reach, it would only be gathered again at once.
  const bool soon = distance >= 0 && distance <= std::max(config_.max_reuse_distance,
                                                          config_.prefetch_bucket_size - 1);
  if (distance != 0 && (!soon || live_ > config_.max_live_parameters)) drop(bucket);
}

void ParamGatherer::begin_pass(bool transient) {
  const std::scoped_lock lock(mutex_);
  if (transient) before_pass_ = order_.position();
  // Shared weights cost nothing, so even code that reads raw memory may have them.
  for (size_t bucket = 0; flat_.shares_memory() && bucket < slots_.size(); ++bucket) {
    if (flat_.buckets()[bucket].gathered) attach(bucket, flat_.buckets()[bucket].full);
  }
}

void ParamGatherer::end_pass() {
  const std::scoped_lock lock(mutex_);
  held_.clear();
  has_negotiated_ = false;
  for (size_t bucket = 0; bucket < slots_.size(); ++bucket) {
    slots_[bucket].users = 0;  // an operator may have thrown
    if (!slots_[bucket].writable) detach(bucket);
  }
  if (const auto position = std::exchange(before_pass_, std::nullopt)) order_.return_to(*position);
}

void ParamGatherer::end_cycle() {
  const std::scoped_lock lock(mutex_);
  order_.end_cycle();
  held_.clear();
  while (!started_.empty()) drop(*started_.begin());
}

void ParamGatherer::with_full(std::span<const size_t> buckets, bool keep_edits,
                              const std::function<void()>& work) {
  std::vector<size_t> opened;
  std::vector<at::Tensor> fingerprints;  // of those whose changes FrozenParams asks for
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
    const torch_ext::NoDispatchGuard no_dispatch;
    const Bucket& record = flat_.buckets()[bucket];
    Slot& slot = slots_[bucket];
    if (!record.gathered || slot.writable) continue;
    held_.erase(bucket);
    drop(bucket);
    opened.push_back(bucket);
    slot.full = flat_.assemble(bucket, record.shard,
                               "with_whole_weights: weight " + param_in(bucket).name());
    slot.tracked = tracker_.track(MemoryKind::weights, MemoryTier::device,
                                  static_cast<int64_t>(slot.full.nbytes()));
    slot.writable = true;
    attach(bucket, slot.full);
    const bool is_followed =
        keep_edits && slot.full.element_size() == 2 && !changed_.contains(bucket);
    fingerprints.push_back(is_followed ? Replica("", slot.full).fingerprint : at::Tensor());
  }
  work();
  if (!keep_edits || opened.empty()) return;

  const torch_ext::NoDispatchGuard no_dispatch;
  const Mesh& mesh = flat_.mesh();
  std::vector<Replica> replicas;
  replicas.reserve(opened.size());
  for (const size_t bucket : opened)
    replicas.emplace_back(param_in(bucket).name(), slots_[bucket].full);
  require_equal(replicas, mesh.data(), mesh.stage(), kEditedDifferently);
  for (size_t i = 0; const size_t bucket : opened) {
    const Bucket& record = flat_.buckets()[bucket];
    if (fingerprints[i].defined() && !fingerprints[i].equal(replicas[i].fingerprint))
      changed_.insert(bucket);
    ++i;
    record.shard.write(slots_[bucket].full.slice(0, record.owned.begin, record.owned.end));
  }
  if (flat_.shares_memory()) mesh.data().barrier("the end of with_whole_weights");
}

const Param& ParamGatherer::param_in(size_t bucket) const {
  return flat_.params()[flat_.buckets()[bucket].layout.members.front().item];
}

void ParamGatherer::start(size_t bucket, bool background) {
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
  const auto bring_own = [own = slot.full.slice(0, record.owned.begin, record.owned.end),
                          shard = slot.shard] { own.copy_(shard->get()); };
  slot.work = flat_.mesh().data().all_gather(
      slot.full, {"gathering weight " + param_in(bucket).name(), background, bring_own});
}

void ParamGatherer::prefetch() {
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
bool ParamGatherer::make_room(int64_t elements, int64_t distance) {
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

void ParamGatherer::await(size_t bucket) {
  Slot& slot = slots_[bucket];
  if (slot.work) slot.work->wait();
  if (slot.shard && !slot.full.defined()) slot.full = slot.shard->get();
  slot.work.reset();
  slot.shard.reset();
}

void ParamGatherer::attach(size_t bucket, const at::Tensor& full) {
  if (std::exchange(slots_[bucket].attached, true)) return;
  const Param& param = param_in(bucket);
  torch_ext::rebind_storage(param.place.storage(),
                            full.slice(0, param.range.begin, param.range.end));
}

void ParamGatherer::detach(size_t bucket) {
  if (!std::exchange(slots_[bucket].attached, false)) return;
  torch_ext::free_storage(param_in(bucket).place.storage(),
                          sharded_param_message(param_in(bucket)));
}

void ParamGatherer::drop(size_t bucket) {
  await(bucket);
  detach(bucket);
  if (started_.erase(bucket) > 0) live_ -= size_of(bucket);
  slots_[bucket] = {};
}

}  // namespace deepshard::zero
