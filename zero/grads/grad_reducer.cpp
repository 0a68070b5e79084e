#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/grads/grad_reducer.h>
#include <deepshard/zero/params/ties.h>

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

GradReducer::GradReducer(const FlatParams& params, ParamGatherer& gatherer, const Config& config,
                         OffloadAllocator& allocator)
    : flat_(params),
      gatherer_(gatherer),
      allocator_(allocator),
      group_(params.mesh().data()),
      transient_(config.zero.stage >= 2 &&
                 (params.sharded() || allocator.offloads(params.device()))),
      overlap_(config.zero.overlap_comm),
      in_place_(config.cpu.gradients_in_place),
      fence_(params.device()),
      states_(params.buckets().size()),
      squares_(at::zeros({2, std::ssize(states_)}, at::device(params.device()).dtype(at::kDouble))),
      written_(params.params().size()),
      used_(params.params().size()) {
  const PrecisionConfig& types = config.precision;
  if (config.adascale.enabled) spread_ = squares_.new_zeros({2, 2});
  if (types.communication) wire_ = precision::scalar_type(*types.communication);
  if (types.accumulation) accumulation_ = precision::scalar_type(*types.accumulation);
  for (size_t bucket = 0; bucket < states_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].frozen) unfreeze(bucket);
  }
}

void GradReducer::unfreeze(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  const at::TensorOptions options =
      accumulation_ ? record.options.dtype(accumulation_) : record.options;
  const Range chunk = record.layout.chunk(group_.rank(), group_.size());
  BucketState& store = states_[bucket];
  if (!transient_) allocate_full(bucket, options);
  store.chunk = transient_ ? allocator_.zeros(chunk.size(), options, MemoryKind::gradients)
                           : OffloadedTensor(part(store.full, chunk));
  order_.push_back(bucket);
  order_chosen_ = false;
}

void GradReducer::add(const at::Tensor& loss, torch_ext::BackwardPass::Factors factors,
                      bool retain_graph, bool last_pass, int64_t count) {
  count_ = count;
  require_no_stray_gradient();
  fence_.take();
  torch_ext::BackwardPass pass(loss, flat_.tensors(), *this);
  reducing_ = transient_ || last_pass;
  if (reducing_ && !order_chosen_) choose_order(pass);
  launched_ = 0;
  collectives_left_ = 0;
  for (size_t bucket = 0; bucket < states_.size(); ++bucket) {
    if (!transient_ && states_[bucket].reduced) reopen(bucket);
    states_[bucket].missing = flat_.buckets()[bucket].layout.members.size();
  }
  run(pass, factors, retain_graph);
  launch_first(ready());
  wait_all();
  if (std::ranges::any_of(states_, [](const BucketState& store) { return store.missing > 0; })) {
    fail("backward ended before every weight that the loss reaches had its gradient");
  }
}

void GradReducer::run(torch_ext::BackwardPass& pass, torch_ext::BackwardPass::Factors factors,
                      bool retain_graph) {
  std::vector<size_t> hooks;
  std::ranges::transform(flat_.tensors(), std::back_inserter(hooks), torch_ext::hook_count);
  gatherer_.pace(this);
  const auto done = c10::make_scope_exit([this] { gatherer_.pace(nullptr); });
  pass.run(factors, retain_graph);
  gatherer_.finish_pass();
  // A region checks only the tensors that it reads.
  for (size_t param = 0; param < hooks.size(); ++param) {
    if (torch_ext::hook_count(flat_.tensors()[param]) == hooks[param]) continue;
    fail(
        "weight {} got another hook during backward, as when a recomputed region calls "
        "register_hook, so that hook would run twice; register it outside the region",
        flat_.params()[param].name());
  }
}

void GradReducer::finish() {
  require_no_stray_gradient();
  fence_.take();
  for (const size_t bucket : order_) {
    if (!states_[bucket].reduced) launch(bucket);
  }
  wait_all();
}

void GradReducer::join_stages() {
  if (spread_.defined()) spread_[1].copy_(squares());
  for (const size_t param : flat_.tied()) {
    used_[param] = is_used_on_any_stage(flat_, param, used_[param]);
    const size_t bucket = flat_.params()[param].bucket;
    const Bucket& record = flat_.buckets()[bucket];
    if (record.frozen) continue;
    const OffloadedTensor values = owned(bucket);
    const auto loan = values.fetch({0, values.size()}, flat_.device());
    record.tied_group->all_reduce(
        loan->get(), {"step: the gradient of tied weight " + flat_.params()[param].name()});
    const at::Tensor squares = squares_[record.split ? 1 : 0][static_cast<int64_t>(bucket)].zero_();
    if (!flat_.is_tied_copy(param)) {
      const at::Tensor chunk =
          part(loan->get(), clip(record.layout.chunk(group_.rank(), group_.size()), record.owned));
      Group().reduce_scatter(chunk, chunk, {.squares = squares});  // alone, that only measures
    }
    loan->write_back();
    loan->finish();
  }
}

at::Tensor GradReducer::align_replicas(const Group& tensor_group) const {
  const at::Tensor squares = squares_.new_zeros({});
  for (size_t bucket = 0; bucket < states_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].split && !flat_.buckets()[bucket].frozen) {
      const OffloadedTensor values = owned(bucket);
      const auto loan = values.fetch({0, values.size()}, flat_.device());
      const at::Tensor own = loan->get().to(at::kDouble, false, true);
      tensor_group.broadcast(loan->get(), 0, {"step: replicated gradients"});
      squares.add_(own.sub_(loan->get()).square_().sum());
      loan->write_back();
      loan->finish();
    }
  }
  return squares;
}

OffloadedTensor GradReducer::owned(size_t bucket) const {
  return flat_.sharded() || transient_ ? states_[bucket].chunk
                                       : OffloadedTensor(states_[bucket].full);
}

void GradReducer::clear() {
  for (BucketState& store : states_) store.reduced = false;
  written_.assign(written_.size(), false);
  used_.assign(used_.size(), false);
  if (spread_.defined()) spread_.zero_();
}

bool GradReducer::accepts_in_place(size_t param) const {
  const size_t bucket = flat_.params()[param].bucket;
  return in_place_ &&
         (transient_ || states_[bucket].full.dtype() == flat_.buckets()[bucket].options.dtype());
}

GradReducer::Slot GradReducer::open(size_t param) {
  fence_.take();
  const Param& record = flat_.params()[param];
  const bool blank = !written_[param];
  written_[param] = true;
  used_[param] = true;
  const at::Tensor sum = record.view_of(full(record.bucket));
  if (!spread_.defined()) return {sum, blank};
  const auto [own, added] = unmeasured_.try_emplace(param);
  if (added) own->second = {blank ? sum : at::empty_like(sum), !blank};
  return {own->second.first, added};
}

void GradReducer::measure_pass(size_t param) {
  const auto entry = unmeasured_.extract(param);
  if (entry.empty()) return;
  const auto& [gradient, apart] = entry.mapped();
  const Param& record = flat_.params()[param];
  const at::Tensor flat = gradient.as_strided({gradient.numel()}, {1});
  const at::Tensor squares = spread_.new_zeros({});
  Group().reduce_scatter(flat, flat, {.squares = squares});  // alone, that only measures
  spread_[0][flat_.buckets()[record.bucket].split ? 1 : 0].add_(squares,
                                                                1.0 / static_cast<double>(count_));
  if (apart) record.view_of(full(record.bucket)).add_(gradient);
}

void GradReducer::complete(size_t param) {
  fence_.take();
  measure_pass(param);
  --states_[flat_.params()[param].bucket].missing;
  if (!gatherer_.negotiates() && collectives_left_ == 0) launch_first(ready());
}

/// A bucket may be ready before a collective on one rank, and after it on another. So until the
/// last of those, buckets start only where the ranks have just met.
void GradReducer::expect_collectives(size_t count) {
  const bool has_met = std::exchange(collectives_left_, count) > 0;
  if (!has_met || !reducing_ || gatherer_.negotiates()) return;
  if (count == 0) return launch_first(ready());
  launch_first(std::ranges::min(comm::gather_numbers(
      group_, std::array{static_cast<int64_t>(ready())}, "backward: the buckets that are ready")));
}

size_t GradReducer::ready() const {
  size_t count = launched_;
  while (reducing_ && count < order_.size() && states_[order_[count]].missing == 0) ++count;
  return count;
}

void GradReducer::launch_first(size_t count) {
  const at::NoGradGuard no_grad;
  fence_.take();
  while (launched_ < count) launch(order_[launched_++]);
}

const at::Tensor& GradReducer::full(size_t bucket) {
  BucketState& store = states_[bucket];
  if (!store.full.defined()) {
    while (!pending_.empty() && pending_.front().reduction.done()) wait_until(pending_.size() - 1);
    allocate_full(bucket, flat_.buckets()[bucket].options);
  }
  return store.full;
}

void GradReducer::allocate_full(size_t bucket, const at::TensorOptions& options) {
  BucketState& store = states_[bucket];
  const BucketLayout& layout = flat_.buckets()[bucket].layout;
  store.full = at::empty({layout.size}, options);
  store.tracked = allocator_.tracker().track(MemoryKind::gradients, MemoryTier::device,
                                             static_cast<int64_t>(store.full.nbytes()));
  zero_gaps(store.full, layout);
}

/// Registration order is only a guess at the order of use, so rank 0's first graph decides.
void GradReducer::choose_order(const torch_ext::BackwardPass& pass) {
  std::vector<uint64_t> priority(states_.size(), UINT64_MAX);
  for (size_t param = 0; param < flat_.params().size(); ++param) {
    // A weight that is not reached now may be later, and must not hold back the other buckets.
    uint64_t& lowest = priority[flat_.params()[param].bucket];
    lowest = std::min(lowest, pass.priority(param).value_or(UINT64_MAX));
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
void GradReducer::reopen(size_t bucket) {
  const BucketLayout& layout = flat_.buckets()[bucket].layout;
  const Range chunk = layout.chunk(group_.rank(), group_.size());
  part(states_[bucket].full, {0, chunk.begin}).zero_();
  part(states_[bucket].full, {chunk.end, layout.size}).zero_();
  states_[bucket].reduced = false;
}

void GradReducer::launch(size_t bucket) {
  BucketState& store = states_[bucket];
  const at::Tensor& values = full(bucket);
  for (const auto& [param, range] : flat_.buckets()[bucket].layout.members) {
    if (!written_[param]) part(values, range).zero_();
    written_[param] = !transient_;
  }
  const std::string& name =
      flat_.params()[flat_.buckets()[bucket].layout.members.front().item].name();
  const CollectiveOptions call{fmt::format("backward: gradient bucket {}, of {}", bucket, name),
                               overlap_};
  const bool accumulate = transient_ && store.reduced;
  const auto chunk = store.chunk.fetch({0, store.chunk.size()}, flat_.device(), accumulate);
  const at::Tensor squares =
      squares_[flat_.buckets()[bucket].split ? 1 : 0][static_cast<int64_t>(bucket)];
  PendingReduce pending{
      bucket, chunk,
      group_.reduce_scatter(chunk->get(), values, {accumulate, wire_, squares}, call),
      std::nullopt};
  if (!flat_.sharded()) pending.gathering = group_.all_gather(values, call);
  store.reduced = true;
  pending_.push_back(std::move(pending));
  if (transient_) wait_until(overlap_ ? kMostInFlight : 0);
}

void GradReducer::wait_until(size_t in_flight) {
  for (; pending_.size() > in_flight; pending_.pop_front()) {
    const PendingReduce& pending = pending_.front();
    pending.reduction.wait();
    if (pending.gathering) pending.gathering->wait();
    if (!transient_) continue;
    states_[pending.bucket].full.reset();
    states_[pending.bucket].tracked.reset();
    pending.chunk->write_back();
    returning_.push_back(pending.chunk);
  }
  for (; returning_.size() > kMostInFlight; returning_.pop_front()) returning_.front()->finish();
}

void GradReducer::wait_all() {
  wait_until(0);
  for (; !returning_.empty(); returning_.pop_front()) returning_.front()->finish();
}

void GradReducer::require_no_stray_gradient() const {
  for (size_t param = 0; param < flat_.tensors().size(); ++param) {
    if (!flat_.tensors()[param].grad().defined()) continue;
    fail(
        "weight {} has a gradient that did not come through this engine's backward, and would be "
        "lost; pass every loss to Engine::backward, or drop that gradient with zero_grad()",
        flat_.params()[param].name());
  }
}

}  // namespace deepshard::zero
