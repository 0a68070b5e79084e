#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/comm/consensus.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/gradients.h>
#include <deepshard/zero/ties.h>

#include <algorithm>

namespace deepshard::zero {
namespace {

// Backward waits rather than let stage 2's buckets pile up behind a slow link.
constexpr size_t kMostInFlight = 2;

at::Tensor part(const at::Tensor& flat, Range range) {
  return flat.slice(0, range.begin, range.end);
}

void zero_gaps(const at::Tensor& flat, const BucketLayout& layout) {
  int64_t end = 0;
  for (const Member& member : layout.members) {
    if (end < member.range.begin) part(flat, {end, member.range.begin}).zero_();
    end = member.range.end;
  }
  if (end < layout.size) part(flat, {end, layout.size}).zero_();
}

}  // namespace

Gradients::Gradients(const FlatWeights& weights, Gatherer& gatherer, const Config& config,
                     Home& home)
    : flat_(weights),
      gatherer_(gatherer),
      home_(home),
      group_(weights.mesh().data()),
      transient_(config.zero.stage >= 2 && (weights.sharded() || home.offloads(weights.device()))),
      overlap_(config.zero.overlap_comm),
      in_place_(config.cpu.gradients_in_place),
      relay_(weights.device()),
      stores_(weights.buckets().size()),
      squares_(
          at::zeros({2, std::ssize(stores_)}, at::device(weights.device()).dtype(at::kDouble))),
      written_(weights.weights().size()),
      used_(weights.weights().size()) {
  const PrecisionConfig& types = config.precision;
  if (config.adascale.enabled) spread_ = squares_.new_zeros({2, 2});
  if (types.communication) wire_ = precision::scalar_type(*types.communication);
  if (types.accumulation) accumulation_ = precision::scalar_type(*types.accumulation);
  for (size_t bucket = 0; bucket < stores_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].dormant) wake(bucket);
  }
}

void Gradients::wake(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  const at::TensorOptions options =
      accumulation_ ? record.options.dtype(accumulation_) : record.options;
  const Range chunk = record.layout.chunk(group_.rank(), group_.size());
  Store& store = stores_[bucket];
  if (!transient_) allocate_whole(bucket, options);
  store.chunk = transient_ ? home_.zeros(chunk.size(), options, MemoryKind::gradients)
                           : Resting(part(store.whole, chunk));
  order_.push_back(bucket);
  order_chosen_ = false;
}

void Gradients::add(const at::Tensor& loss, device::BackwardPass::Factors factors,
                    bool retain_graph, bool last_pass, int64_t count) {
  count_ = count;
  require_no_stray_gradient();
  relay_.take();
  device::BackwardPass pass(loss, flat_.tensors(), *this);
  reducing_ = transient_ || last_pass;
  if (reducing_ && !order_chosen_) choose_order(pass);
  launched_ = 0;
  collectives_left_ = 0;
  for (size_t bucket = 0; bucket < stores_.size(); ++bucket) {
    if (!transient_ && stores_[bucket].reduced) reopen(bucket);
    stores_[bucket].missing = flat_.buckets()[bucket].layout.members.size();
  }
  run(pass, factors, retain_graph);
  launch_first(ready());
  land_all();
  if (std::ranges::any_of(stores_, [](const Store& store) { return store.missing > 0; })) {
    fail("backward ended before every weight that the loss reaches had its gradient");
  }
}

void Gradients::run(device::BackwardPass& pass, device::BackwardPass::Factors factors,
                    bool retain_graph) {
  std::vector<size_t> hooks;
  std::ranges::transform(flat_.tensors(), std::back_inserter(hooks), device::hook_count);
  gatherer_.pace(this);
  const auto done = c10::make_scope_exit([this] { gatherer_.pace(nullptr); });
  pass.run(factors, retain_graph);
  gatherer_.finish_pass();
  // A region checks only the tensors that it reads.
  for (size_t weight = 0; weight < hooks.size(); ++weight) {
    if (device::hook_count(flat_.tensors()[weight]) == hooks[weight]) continue;
    fail(
        "weight {} got another hook during backward, as when a recomputed region calls "
        "register_hook, so that hook would run twice; register it outside the region",
        flat_.weights()[weight].name());
  }
}

void Gradients::finish() {
  require_no_stray_gradient();
  relay_.take();
  for (const size_t bucket : order_) {
    if (!stores_[bucket].reduced) launch(bucket);
  }
  land_all();
}

void Gradients::join_stages() {
  if (spread_.defined()) spread_[1].copy_(squares());
  for (const size_t weight : flat_.tied()) {
    used_[weight] = is_used_on_any_stage(flat_, weight, used_[weight]);
    const size_t bucket = flat_.weights()[weight].bucket;
    const Bucket& record = flat_.buckets()[bucket];
    if (record.dormant) continue;
    const Resting values = owned(bucket);
    const auto loan = values.borrow({0, values.size()}, flat_.device());
    record.holders->all_reduce(
        loan->get(), {"step: the gradient of tied weight " + flat_.weights()[weight].name()});
    const at::Tensor squares = squares_[record.split ? 1 : 0][static_cast<int64_t>(bucket)].zero_();
    if (!flat_.is_tied_copy(weight)) {
      const at::Tensor chunk =
          part(loan->get(), clip(record.layout.chunk(group_.rank(), group_.size()), record.owned));
      Group().reduce_scatter(chunk, chunk, {.squares = squares});  // alone, that only measures
    }
    loan->give_back();
    loan->finish();
  }
}

at::Tensor Gradients::align_replicas(const Group& tensor_group) const {
  const at::Tensor squares = squares_.new_zeros({});
  for (size_t bucket = 0; bucket < stores_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].split && !flat_.buckets()[bucket].dormant) {
      const Resting values = owned(bucket);
      const auto loan = values.borrow({0, values.size()}, flat_.device());
      const at::Tensor own = loan->get().to(at::kDouble, false, true);
      tensor_group.broadcast(loan->get(), 0, {"step: replicated gradients"});
      squares.add_(own.sub_(loan->get()).square_().sum());
      loan->give_back();
      loan->finish();
    }
  }
  return squares;
}

Resting Gradients::owned(size_t bucket) const {
  return flat_.sharded() || transient_ ? stores_[bucket].chunk : Resting(stores_[bucket].whole);
}

void Gradients::clear() {
  for (Store& store : stores_) store.reduced = false;
  written_.assign(written_.size(), false);
  used_.assign(used_.size(), false);
  if (spread_.defined()) spread_.zero_();
}

bool Gradients::accepts_in_place(size_t weight) const {
  const size_t bucket = flat_.weights()[weight].bucket;
  return in_place_ &&
         (transient_ || stores_[bucket].whole.dtype() == flat_.buckets()[bucket].options.dtype());
}

Gradients::Slot Gradients::open(size_t weight) {
  relay_.take();
  const Weight& record = flat_.weights()[weight];
  const bool blank = !written_[weight];
  written_[weight] = true;
  used_[weight] = true;
  const at::Tensor sum = record.view_of(whole(record.bucket));
  if (!spread_.defined()) return {sum, blank};
  const auto [own, added] = unmeasured_.try_emplace(weight);
  if (added) own->second = {blank ? sum : at::empty_like(sum), !blank};
  return {own->second.first, added};
}

void Gradients::measure_pass(size_t weight) {
  const auto entry = unmeasured_.extract(weight);
  if (entry.empty()) return;
  const auto& [gradient, apart] = entry.mapped();
  const Weight& record = flat_.weights()[weight];
  const at::Tensor flat = gradient.as_strided({gradient.numel()}, {1});
  const at::Tensor squares = spread_.new_zeros({});
  Group().reduce_scatter(flat, flat, {.squares = squares});  // alone, that only measures
  spread_[0][flat_.buckets()[record.bucket].split ? 1 : 0].add_(squares,
                                                                1.0 / static_cast<double>(count_));
  if (apart) record.view_of(whole(record.bucket)).add_(gradient);
}

void Gradients::complete(size_t weight) {
  relay_.take();
  measure_pass(weight);
  --stores_[flat_.weights()[weight].bucket].missing;
  if (!gatherer_.negotiates() && collectives_left_ == 0) launch_first(ready());
}

/// A bucket may be ready before a collective on one rank, and after it on another. So until the
/// last of those, buckets start only where the ranks have just met.
void Gradients::expect_collectives(size_t count) {
  const bool has_met = std::exchange(collectives_left_, count) > 0;
  if (!has_met || !reducing_ || gatherer_.negotiates()) return;
  if (count == 0) return launch_first(ready());
  launch_first(std::ranges::min(comm::gather_numbers(
      group_, std::array{static_cast<int64_t>(ready())}, "backward: the buckets that are ready")));
}

size_t Gradients::ready() const {
  size_t count = launched_;
  while (reducing_ && count < order_.size() && stores_[order_[count]].missing == 0) ++count;
  return count;
}

void Gradients::launch_first(size_t count) {
  const at::NoGradGuard no_grad;
  relay_.take();
  while (launched_ < count) launch(order_[launched_++]);
}

const at::Tensor& Gradients::whole(size_t bucket) {
  Store& store = stores_[bucket];
  if (!store.whole.defined()) {
    while (!flights_.empty() && flights_.front().reduction.done()) land_until(flights_.size() - 1);
    allocate_whole(bucket, flat_.buckets()[bucket].options);
  }
  return store.whole;
}

void Gradients::allocate_whole(size_t bucket, const at::TensorOptions& options) {
  Store& store = stores_[bucket];
  const BucketLayout& layout = flat_.buckets()[bucket].layout;
  store.whole = at::empty({layout.size}, options);
  store.claim = home_.ledger().claim(MemoryKind::gradients, MemoryTier::device,
                                     static_cast<int64_t>(store.whole.nbytes()));
  zero_gaps(store.whole, layout);
}

/// Registration order is only a guess at the order of use, so rank 0's first graph decides.
void Gradients::choose_order(const device::BackwardPass& pass) {
  std::vector<uint64_t> priority(stores_.size(), UINT64_MAX);
  for (size_t weight = 0; weight < flat_.weights().size(); ++weight) {
    // A weight that is not reached now may be later, and must not hold back the other buckets.
    uint64_t& lowest = priority[flat_.weights()[weight].bucket];
    lowest = std::min(lowest, pass.priority(weight).value_or(UINT64_MAX));
  }
  std::ranges::replace(priority, UINT64_MAX, 0);
  std::ranges::stable_sort(order_, std::greater{}, [&](size_t bucket) { return priority[bucket]; });
  static_assert(sizeof(size_t) == sizeof(int64_t));
  group_.broadcast(at::from_blob(order_.data(), {std::ssize(order_)}, at::kLong), 0,
                   {"backward: the order of buckets"});
  order_chosen_ = true;
}

/// A further pass follows the reduction. Only this rank's chunk may keep the sum so far, or it
/// would be counted again.
void Gradients::reopen(size_t bucket) {
  const BucketLayout& layout = flat_.buckets()[bucket].layout;
  const Range chunk = layout.chunk(group_.rank(), group_.size());
  part(stores_[bucket].whole, {0, chunk.begin}).zero_();
  part(stores_[bucket].whole, {chunk.end, layout.size}).zero_();
  stores_[bucket].reduced = false;
}

void Gradients::launch(size_t bucket) {
  Store& store = stores_[bucket];
  const at::Tensor& values = whole(bucket);
  for (const auto& [weight, range] : flat_.buckets()[bucket].layout.members) {
    if (!written_[weight]) part(values, range).zero_();
    written_[weight] = !transient_;
  }
  const std::string& name =
      flat_.weights()[flat_.buckets()[bucket].layout.members.front().item].name();
  const Call call{fmt::format("backward: gradient bucket {}, of {}", bucket, name), overlap_};
  const bool accumulate = transient_ && store.reduced;
  const auto chunk = store.chunk.borrow({0, store.chunk.size()}, flat_.device(), accumulate);
  const at::Tensor squares =
      squares_[flat_.buckets()[bucket].split ? 1 : 0][static_cast<int64_t>(bucket)];
  Flight flight{bucket, chunk,
                group_.reduce_scatter(chunk->get(), values, {accumulate, wire_, squares}, call),
                std::nullopt};
  if (!flat_.sharded()) flight.gathering = group_.all_gather(values, call);
  store.reduced = true;
  flights_.push_back(std::move(flight));
  if (transient_) land_until(overlap_ ? kMostInFlight : 0);
}

void Gradients::land_until(size_t in_flight) {
  for (; flights_.size() > in_flight; flights_.pop_front()) {
    const Flight& flight = flights_.front();
    flight.reduction.wait();
    if (flight.gathering) flight.gathering->wait();
    if (!transient_) continue;
    stores_[flight.bucket].whole.reset();
    stores_[flight.bucket].claim.reset();
    flight.chunk->give_back();
    returning_.push_back(flight.chunk);
  }
  for (; returning_.size() > kMostInFlight; returning_.pop_front()) returning_.front()->finish();
}

void Gradients::land_all() {
  land_until(0);
  for (; !returning_.empty(); returning_.pop_front()) returning_.front()->finish();
}

void Gradients::require_no_stray_gradient() const {
  for (size_t weight = 0; weight < flat_.tensors().size(); ++weight) {
    if (!flat_.tensors()[weight].grad().defined()) continue;
    fail(
        "weight {} has a gradient that did not come through this engine's backward, and would be "
        "lost; pass every loss to Engine::backward, or drop that gradient with zero_grad()",
        flat_.weights()[weight].name());
  }
}

}  // namespace deepshard::zero
