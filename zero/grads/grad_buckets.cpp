#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <deepshard/precision/casts.h>
#include <deepshard/zero/grads/grad_buckets.h>
#include <fmt/format.h>

namespace deepshard::zero {
namespace {

// Backward waits rather than let stage 2's buckets pile up behind a slow network.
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

GradBuckets::GradBuckets(const FlatParams& params, const Config& config,
                         storage::OffloadAllocator& allocator)
    : flat_(params),
      allocator_(allocator),
      transient_(config.zero.stage >= 2 &&
                 (params.sharded() || allocator.offloads(params.device()))),
      overlap_(params.device().is_cpu() ? config.zero.overlap_comm
                                        : config.zero.overlap_comm_on_gpu),
      in_place_(config.cpu.gradients_in_place),
      states_(params.buckets().size()),
      squares_(at::zeros({2, std::ssize(states_)}, at::device(params.device()).dtype(at::kDouble))),
      written_(params.params().size()) {
  const PrecisionConfig& types = config.precision;
  if (types.communication) comm_dtype_ = precision::scalar_type(*types.communication);
  if (types.accumulation) accumulation_ = precision::scalar_type(*types.accumulation);
}

std::pair<at::Tensor, bool> GradBuckets::open(size_t param) {
  const Param& record = flat_.params()[param];
  const bool blank = !written_[param];
  written_[param] = true;
  return {record.view_of(full(record.bucket)), blank};
}

void GradBuckets::unfreeze(size_t bucket) {
  const Bucket& record = flat_.buckets()[bucket];
  const at::TensorOptions options =
      accumulation_ ? record.options.dtype(accumulation_) : record.options;
  const Range chunk = record.layout.chunk(record.ranks.shard.rank(), record.ranks.shard.size());
  BucketState& state = states_[bucket];
  if (!transient_) allocate_full(bucket, options);
  state.chunk = transient_ ? allocator_.zeros(chunk.size(), options, MemoryKind::gradients)
                           : storage::OffloadedTensor(part(state.full, chunk));
}

bool GradBuckets::accepts_in_place(size_t param) const {
  const size_t bucket = flat_.params()[param].bucket;
  return in_place_ &&
         (transient_ || states_[bucket].full.dtype() == flat_.buckets()[bucket].options.dtype());
}

const at::Tensor& GradBuckets::full(size_t bucket) {
  BucketState& state = states_[bucket];
  if (!state.full.defined()) {
    while (!pending_.empty() && pending_.front().works.back().done())
      wait_until(pending_.size() - 1);
    allocate_full(bucket, flat_.buckets()[bucket].options);
  }
  return state.full;
}

void GradBuckets::allocate_full(size_t bucket, const at::TensorOptions& options) {
  BucketState& state = states_[bucket];
  const BucketLayout& layout = flat_.buckets()[bucket].layout;
  state.full = at::empty({layout.size}, options);
  state.tracked = allocator_.tracker().track(MemoryKind::gradients, MemoryTier::device,
                                             static_cast<int64_t>(state.full.nbytes()));
  zero_gaps(state.full, layout);
}

/// Another backward pass follows the reduction. Only this rank's chunk may keep the sum so far, or
/// it would be counted again.
void GradBuckets::reopen(size_t bucket) {
  const BucketLayout& layout = flat_.buckets()[bucket].layout;
  const Range chunk = layout.chunk(ranks_of(bucket).shard.rank(), ranks_of(bucket).shard.size());
  part(states_[bucket].full, {0, chunk.begin}).zero_();
  part(states_[bucket].full, {chunk.end, layout.size}).zero_();
  if (!keeps_sum(bucket)) part(states_[bucket].full, chunk).zero_();
  states_[bucket].reduced = states_[bucket].has_replicas = false;
}

/// Returns whether a further pass adds to this rank's chunk. Of a sum over the replicas, only one
/// of them may keep its copy.
bool GradBuckets::keeps_sum(size_t bucket) const {
  return states_[bucket].reduced &&
         (!states_[bucket].has_replicas || ranks_of(bucket).replica.rank() == 0);
}

GradBuckets::PendingReduce GradBuckets::describe(std::span<const size_t> buckets) const {
  return {{buckets.begin(), buckets.end()},
          {fmt::format("backward: gradient bucket {}, of {}", buckets[0], flat_.describe(buckets)),
           overlap_}};
}

at::Tensor GradBuckets::squares_of(size_t bucket) const {
  return squares_[flat_.buckets()[bucket].placement.is_tensor_parallel() ? 1 : 0]
                 [static_cast<int64_t>(bucket)];
}

void GradBuckets::launch(std::span<const size_t> buckets, bool last) {
  const auto& [all, shards, replicas] = ranks_of(buckets[0]);
  PendingReduce pending = describe(buckets);
  std::vector<ReduceScatter> parts;
  std::vector<at::Tensor> fulls;
  for (const size_t bucket : buckets) {
    BucketState& state = states_[bucket];
    const at::Tensor& values = fulls.emplace_back(full(bucket));
    for (const auto& [param, range] : flat_.buckets()[bucket].layout.members) {
      if (!written_[param]) part(values, range).zero_();
      written_[param] = !transient_;
    }
    const bool accumulate = transient_ && keeps_sum(bucket);
    pending.chunks.push_back(
        state.chunk.fetch({0, state.chunk.size()}, flat_.device(), accumulate));
    parts.push_back(
        {pending.chunks.back()->get(),
         values,
         {accumulate, comm_dtype_, replicas.size() == 1 ? squares_of(bucket) : at::Tensor()}});
    state.reduced = true;
    state.has_replicas = replicas.size() == 1;
  }
  pending.works.push_back(shards.reduce_scatter_coalesced(parts, pending.call));
  if (!flat_.sharded()) pending.works.push_back(shards.all_gather_coalesced(fulls, pending.call));
  if (last && replicas.size() > 1) sum_replicas(pending);
  enqueue(std::move(pending));
}

void GradBuckets::complete(size_t bucket) {
  const BucketState& state = states_[bucket];
  if (!state.reduced) return launch({&bucket, 1}, true);
  if (state.has_replicas) return;
  PendingReduce pending = describe({&bucket, 1});
  pending.chunks.push_back(state.chunk.fetch({0, state.chunk.size()}, flat_.device()));
  sum_replicas(pending);
  enqueue(std::move(pending));
}

/// A reduce-scatter and an all-gather have an all-reduce's traffic, and let each rank measure a
/// different part of the sum.
void GradBuckets::sum_replicas(PendingReduce& pending) {
  std::vector<ReduceScatter> parts;
  std::vector<at::Tensor> chunks;
  const Group& replicas = ranks_of(pending.buckets[0]).replica;
  for (const size_t bucket : pending.buckets) {
    const Bucket& record = flat_.buckets()[bucket];
    const at::Tensor& chunk = chunks.emplace_back(pending.chunks[chunks.size()]->get());
    parts.push_back({part(chunk, clip(record.unique, record.owned)),
                     chunk,
                     {false, comm_dtype_, squares_of(bucket)}});
    states_[bucket].has_replicas = true;
  }
  CollectiveOptions call = pending.call;
  call.label += ", between the replicas";
  if (!pending.works.empty()) call.after = pending.works.back();
  pending.works.push_back(replicas.reduce_scatter_coalesced(parts, call));
  pending.works.push_back(replicas.all_gather_coalesced(chunks, call));
}

void GradBuckets::enqueue(PendingReduce pending) {
  pending_.push_back(std::move(pending));
  if (transient_) wait_until(overlap_ ? kMostInFlight : 0);
}

void GradBuckets::wait_until(size_t in_flight) {
  for (; pending_.size() > in_flight; pending_.pop_front()) {
    const PendingReduce& pending = pending_.front();
    for (const Work& work : pending.works) work.wait();
    for (size_t i = 0; transient_ && i < pending.buckets.size(); ++i) {
      states_[pending.buckets[i]].full.reset();
      states_[pending.buckets[i]].tracked.reset();
      pending.chunks[i]->write_back();
      writing_back_.push_back(pending.chunks[i]);
    }
  }
  for (; writing_back_.size() > kMostInFlight; writing_back_.pop_front())
    writing_back_.front()->finish();
}

void GradBuckets::wait_all() {
  wait_until(0);
  for (; !writing_back_.empty(); writing_back_.pop_front()) writing_back_.front()->finish();
}

at::Tensor GradBuckets::align_replicas(const Group& tensor_group) const {
  const at::Tensor squares = squares_.new_zeros({});
  for (size_t bucket = 0; bucket < states_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].placement.is_tensor_parallel() &&
        !flat_.buckets()[bucket].frozen) {
      const storage::OffloadedTensor values = owned(bucket);
      const auto view = values.fetch({0, values.size()}, flat_.device());
      const at::Tensor local = view->get().to(at::kDouble, false, true);
      tensor_group.broadcast(view->get(), 0, {"step: replicated gradients"});
      squares.add_(local.sub_(view->get()).square_().sum());
      view->write_back();
      view->finish();
    }
  }
  return squares;
}

storage::OffloadedTensor GradBuckets::owned(size_t bucket) const {
  return flat_.sharded() || transient_ ? states_[bucket].chunk
                                       : storage::OffloadedTensor(states_[bucket].full);
}

void GradBuckets::sum_tied(size_t param) {
  const size_t bucket = flat_.params()[param].bucket;
  const Bucket& record = flat_.buckets()[bucket];
  if (record.frozen) return;
  const storage::OffloadedTensor values = owned(bucket);
  const auto view = values.fetch({0, values.size()}, flat_.device());
  record.placement.tied_group->all_reduce(
      view->get(), {"step: the gradient of tied parameter " + flat_.params()[param].name()});
  const at::Tensor squares = squares_of(bucket).zero_();
  if (!flat_.is_tied_copy(param)) {
    const at::Tensor chunk = part(view->get(), clip(record.unique, record.owned));
    Group().reduce_scatter(chunk, chunk, {.squares = squares});  // one rank only measures
  }
  view->write_back();
  view->finish();
}

void GradBuckets::clear() {
  for (BucketState& state : states_) state.reduced = state.has_replicas = false;
  written_.assign(written_.size(), false);
}

}  // namespace deepshard::zero
