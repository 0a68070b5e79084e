#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/comm/failure.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/torch_ext/geometry.h>
#include <deepshard/torch_ext/graph_collectives.h>
#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/gather/gather_guard.h>
#include <deepshard/zero/gather/gatherer.h>
#include <deepshard/zero/params/replicas.h>

namespace deepshard::zero {

ParamGatherer::ParamGatherer(const FlatParams& params, ZeroConfig config,
                             device::MemoryTracker tracker)
    : flat_(params),
      gathered_(params, std::move(config), std::move(tracker)),
      is_collective_(params.sharded() && !params.shares_memory() &&
                     std::ranges::any_of(params.buckets(), &Bucket::gathered)) {
  comm::advise_on_mismatch(
      "gathering parameter ",
      "If ranks use different parts of a module, such as its experts, name that module in "
      "zero_optimization.leaf_module, and stage 3 gathers it as a unit");
  for (size_t bucket = 0; bucket < flat_.buckets().size(); ++bucket) {
    if (flat_.buckets()[bucket].gathered)
      GatherGuard::register_param(gathered_.param_in(bucket).place.storage(), *this, bucket);
  }
}

ParamGatherer::~ParamGatherer() {
  try {
    finish_updates();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the engine has failed already
  }
  GatherGuard::unregister(*this);
  for (size_t bucket = 0; bucket < flat_.buckets().size(); ++bucket) {
    if (!flat_.buckets()[bucket].gathered) continue;
    torch_ext::free_storage(
        gathered_.param_in(bucket).place.storage(),
        fmt::format("The parameter {} was sharded by ZeRO stage 3, and its engine is gone. Copy "
                    "what you need first, in Engine::with_whole_weights.",
                    gathered_.param_in(bucket).name()));
  }
}

void ParamGatherer::start_updates(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  has_updates_ = true;
  for (const size_t bucket : buckets) {
    updated_.start(bucket);
    for (const Member& member : flat_.buckets()[bucket].layout.members)
      GatherGuard::register_param(flat_.params()[member.item].place.storage(), *this, bucket);
  }
}

void ParamGatherer::finish_updates() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(has_updates_, false)) return;
  GatherGuard::unregister(*this);
  updated_.await_all();
}

void ParamGatherer::acquire(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  if (has_updates_) {
    for (const size_t bucket : buckets) updated_.await(bucket);
    return;
  }
  if (!negotiates_) {
    for (const size_t bucket : buckets) gathered_.pin(bucket);
    return;
  }
  const auto is_full = [&](size_t bucket) { return held_.contains(bucket) || is_writable(bucket); };
  if (!std::ranges::all_of(buckets, is_full)) negotiate(buckets);
}

void ParamGatherer::release(std::span<const size_t> buckets) {
  const std::scoped_lock lock(mutex_);
  if (negotiates_ || has_updates_) return;
  for (const size_t bucket : buckets) gathered_.unpin(bucket);
}

void ParamGatherer::edit(size_t bucket, const std::function<void()>& work) {
  if (flat_.tensors()[flat_.buckets()[bucket].layout.members.front().item].requires_grad()) {
    fail(
        "parameter {} is sharded by ZeRO stage 3, and cannot be edited in a pass unless it is "
        "frozen; edit it in Engine::with_whole_weights, or keep it unsharded with "
        "stage3_param_persistence_threshold",
        gathered_.param_in(bucket).name());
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
  negotiate_until_all_arrive(flat_.mesh().data_and_sequence().size());
  const torch_ext::NoDispatchGuard no_dispatch;
  hold_only({});
  has_negotiated_ = false;
}

void ParamGatherer::negotiate_until_all_arrive(int ranks) {
  const std::scoped_lock lock(mutex_);
  if (!negotiates_ ||
      (ranks != flat_.mesh().data_and_sequence().size() && ranks != torch_ext::kAllDataRanks))
    return;
  const torch_ext::NoDispatchGuard no_dispatch;
  while (negotiate({})) {
  }
}

/// Collective. Returns whether any rank lacks a bucket.
bool ParamGatherer::negotiate(std::span<const size_t> lacking) {
  constexpr size_t kBits = 63;
  // The message holds the number of ready reductions, and then a bit for each bucket.
  std::vector<int64_t> mine(2 + flat_.buckets().size() / kBits);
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
  const std::vector<int64_t> all = comm::gather_numbers(
      flat_.mesh().data_and_sequence(), mine, "agreeing on the next parameters to gather");
  for (size_t i = 0; i < all.size(); ++i) {
    int64_t& agreed = mine[i % mine.size()];
    agreed = i % mine.size() == 0 ? std::min(agreed, all[i]) : agreed | all[i];
  }
  if (reductions_ != nullptr) reductions_->launch_first(mine[0]);

  std::set<size_t> wanted;
  for (size_t bucket = 0; bucket < flat_.buckets().size(); ++bucket) {
    if ((mine[1 + bucket / kBits] >> bucket % kBits & 1) != 0 && !is_writable(bucket))
      wanted.insert(bucket);
  }
  // The ranks may negotiate inside an operator, which still needs its parameters.
  if (!wanted.empty()) hold_only(wanted);
  return !wanted.empty();
}

void ParamGatherer::hold_only(const std::set<size_t>& buckets) {
  const std::set<size_t> before = std::exchange(held_, buckets);
  for (const size_t bucket : before) {
    if (!buckets.contains(bucket)) gathered_.unpin(bucket);
  }
  for (const size_t bucket : buckets) {
    if (!before.contains(bucket)) gathered_.pin(bucket);
  }
}

void ParamGatherer::begin_pass(bool transient) {
  const std::scoped_lock lock(mutex_);
  gathered_.begin_pass(transient);
}

void ParamGatherer::end_pass() {
  const std::scoped_lock lock(mutex_);
  held_.clear();
  has_negotiated_ = false;
  gathered_.end_pass();
}

void ParamGatherer::end_cycle() {
  const std::scoped_lock lock(mutex_);
  held_.clear();
  gathered_.end_cycle();
}

void ParamGatherer::with_full(std::span<const size_t> buckets, bool keep_edits,
                              const std::function<void()>& work) {
  FullScope scope(*this, buckets, keep_edits);
  work();
  scope.write_back();
}

ParamGatherer::FullScope::FullScope(ParamGatherer& gatherer, bool keep_edits)
    : gatherer_(gatherer), keep_edits_(keep_edits) {
  ++gatherer_.scopes_;
}

// It delegates, so that the destructor runs if a collective throws.
ParamGatherer::FullScope::FullScope(ParamGatherer& gatherer, std::span<const size_t> buckets,
                                    bool keep_edits)
    : FullScope(gatherer, keep_edits) {
  gatherer_.finish_updates();
  for (const size_t bucket : buckets) {
    const std::scoped_lock lock(gatherer_.mutex_);
    const torch_ext::NoDispatchGuard no_dispatch;
    if (!gatherer_.flat_.buckets()[bucket].gathered || gatherer_.is_writable(bucket)) continue;
    gatherer_.held_.erase(bucket);
    Opened& opened =
        opened_.emplace_back(Opened{bucket, gatherer_.gathered_.open_writable(bucket)});
    if (keep_edits && opened.full.element_size() == 2 && !gatherer_.changed_.contains(bucket))
      opened.fingerprint = Replica("", opened.full).fingerprint;
  }
}

ParamGatherer::FullScope::~FullScope() {
  const std::scoped_lock lock(gatherer_.mutex_);
  --gatherer_.scopes_;
  for (const Opened& opened : opened_) gatherer_.gathered_.close_writable(opened.bucket);
}

void ParamGatherer::FullScope::write_back() {
  if (!keep_edits_ || opened_.empty()) return;
  const torch_ext::NoDispatchGuard no_dispatch;
  const FlatParams& flat = gatherer_.flat_;
  const Mesh& mesh = flat.mesh();
  std::vector<Replica> replicas;
  replicas.reserve(opened_.size());
  for (const Opened& opened : opened_)
    replicas.emplace_back(gatherer_.gathered_.param_in(opened.bucket).name(), opened.full,
                          flat.buckets()[opened.bucket].placement);
  require_equal_copies(replicas, mesh, kEditedDifferently);
  for (size_t i = 0; const auto& [bucket, full, fingerprint] : opened_) {
    const Bucket& record = flat.buckets()[bucket];
    const at::Tensor& now = replicas[i++].fingerprint;
    if (fingerprint.defined() && !fingerprint.equal(now)) gatherer_.changed_.insert(bucket);
    record.shard.write(full.slice(0, record.owned.begin, record.owned.end));
  }
  if (flat.shares_memory()) mesh.data_and_sequence().barrier("the end of with_whole_weights");
}

}  // namespace deepshard::zero
