#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <deepshard/config_schemas/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/gradients.h>

#include <algorithm>
#include <numeric>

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

Gradients::Gradients(const FlatWeights& weights, const Config& config, Group group)
    : flat_(weights),
      group_(std::move(group)),
      transient_(weights.sharded() && config.zero.stage >= 2),
      overlap_(config.zero.overlap_comm),
      in_place_(config.cpu.gradients_in_place),
      relay_(weights.tensors().front().device()),
      written_(weights.weights().size()),
      used_(weights.weights().size()),
      order_(weights.buckets().size()) {
  const PrecisionConfig& types = config.precision;
  if (types.communication) wire_ = precision::scalar_type(*types.communication);
  for (const Bucket& bucket : flat_.buckets()) {
    at::TensorOptions options = bucket.weights.options();
    if (types.accumulation) options = options.dtype(precision::scalar_type(*types.accumulation));
    const Range chunk = bucket.layout.chunk(group_.rank(), group_.size());
    Store& store = stores_.emplace_back();
    if (!transient_) store.whole = at::zeros({bucket.layout.size}, options);
    store.chunk = transient_ ? at::zeros({chunk.size()}, options) : part(store.whole, chunk);
  }
  std::iota(order_.begin(), order_.end(), 0);
  peak_bytes_ = held_bytes();
}

void Gradients::add(const at::Tensor& loss, double scale, bool retain_graph, bool last_pass) {
  require_no_stray_gradient();
  relay_.take();
  device::BackwardPass pass(loss, flat_.tensors(), *this);
  reducing_ = transient_ || last_pass;
  if (reducing_ && !order_chosen_) choose_order(pass);
  launched_ = 0;
  for (size_t bucket = 0; bucket < stores_.size(); ++bucket) {
    if (!transient_ && stores_[bucket].reduced) reopen(bucket);
    stores_[bucket].missing = flat_.buckets()[bucket].layout.members.size();
  }
  pass.run(scale, retain_graph);
  relay_.take();
  land_until(0);
  if (std::ranges::any_of(stores_, [](const Store& store) { return store.missing > 0; })) {
    fail("backward ended before every weight that the loss reaches had its gradient");
  }
}

Gradients::Squares Gradients::finish() {
  require_no_stray_gradient();
  relay_.take();
  for (const size_t bucket : order_) {
    if (!stores_[bucket].reduced) launch(bucket);
  }
  land_until(0);
  Squares sums;
  for (size_t bucket = 0; bucket < stores_.size(); ++bucket) {
    (flat_.buckets()[bucket].split ? sums.split : sums.replicated) += stores_[bucket].squares;
  }
  return sums;
}

void Gradients::align_replicas(const Group& tensor_group) const {
  for (size_t bucket = 0; bucket < stores_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].split)
      tensor_group.broadcast(owned(bucket), 0, {"step: replicated gradients"});
  }
}

at::Tensor Gradients::owned(size_t bucket) const {
  return flat_.sharded() ? stores_[bucket].chunk : stores_[bucket].whole;
}

void Gradients::clear() {
  for (Store& store : stores_) store.reduced = false;
  written_.assign(written_.size(), false);
  used_.assign(used_.size(), false);
}

int64_t Gradients::held_bytes() const {
  size_t bytes = 0;
  for (const Store& store : stores_) {
    if (store.whole.defined()) bytes += store.whole.nbytes();
    if (transient_) bytes += store.chunk.nbytes();
  }
  return static_cast<int64_t>(bytes);
}

bool Gradients::accepts_in_place(size_t weight) const {
  const size_t bucket = flat_.weights()[weight].bucket;
  return in_place_ &&
         (transient_ || stores_[bucket].whole.dtype() == flat_.buckets()[bucket].weights.dtype());
}

Gradients::Slot Gradients::open(size_t weight) {
  relay_.take();
  const Weight& record = flat_.weights()[weight];
  const bool blank = !written_[weight];
  written_[weight] = true;
  used_[weight] = true;
  return {record.view_of(whole(record.bucket)), blank};
}

void Gradients::complete(size_t weight) {
  relay_.take();
  --stores_[flat_.weights()[weight].bucket].missing;
  while (reducing_ && launched_ < order_.size() && stores_[order_[launched_]].missing == 0) {
    launch(order_[launched_++]);
  }
}

const at::Tensor& Gradients::whole(size_t bucket) {
  Store& store = stores_[bucket];
  if (!store.whole.defined()) {
    while (!flights_.empty() && flights_.front().reduction.done()) land_until(flights_.size() - 1);
    const Bucket& record = flat_.buckets()[bucket];
    store.whole = at::empty({record.layout.size}, record.weights.options());
    zero_gaps(store.whole, record.layout);
    peak_bytes_ = std::max(peak_bytes_, held_bytes());
  }
  return store.whole;
}

/// Registration order is only a guess at the order of use, so rank 0's first graph decides.
void Gradients::choose_order(const device::BackwardPass& pass) {
  std::vector<uint64_t> priority(order_.size(), UINT64_MAX);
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
  const Call call{fmt::format("backward: gradient bucket {}", bucket), overlap_};
  Flight flight{
      bucket,
      group_.reduce_scatter(store.chunk, values, {transient_ && store.reduced, wire_}, call),
      std::nullopt};
  if (!flat_.sharded()) flight.gathering = group_.all_gather(values, call);
  store.reduced = true;
  flights_.push_back(std::move(flight));
  if (transient_) land_until(overlap_ ? kMostInFlight : 0);
}

void Gradients::land_until(size_t in_flight) {
  for (; flights_.size() > in_flight; flights_.pop_front()) {
    const Flight& flight = flights_.front();
    stores_[flight.bucket].squares = flight.reduction.wait();
    if (flight.gathering) flight.gathering->wait();
    if (transient_) stores_[flight.bucket].whole.reset();
  }
}

void Gradients::require_no_stray_gradient() const {
  for (size_t weight = 0; weight < flat_.tensors().size(); ++weight) {
    if (!flat_.tensors()[weight].grad().defined()) continue;
    fail(
        "weight {} has a gradient that did not come through this engine's backward, and would be "
        "lost; pass every loss to Engine::backward, or drop that gradient with zero_grad()",
        flat_.weights()[weight].names.front());
  }
}

}  // namespace deepshard::zero
