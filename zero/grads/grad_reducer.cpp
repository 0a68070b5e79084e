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
GradReducer::GradReducer(const FlatParams& params, ParamGatherer& gatherer, const Config& config,
                         storage::OffloadAllocator& allocator)
    : flat_(params),
      gatherer_(gatherer),
      buckets_(params, config, allocator),
      group_(params.mesh().data_and_sequence()),
      fence_(params.device()),
      missing_(params.buckets().size()),
      used_(params.params().size()),
      coalescing_limit_(coalescing_limit(config.zero)) {
  if (config.adascale.enabled)
    variance_stats_ = at::zeros({2, 2}, at::device(params.device()).dtype(at::kDouble));
  for (size_t bucket = 0; bucket < missing_.size(); ++bucket) {
    if (!flat_.buckets()[bucket].frozen) unfreeze(bucket);
  }
}

void GradReducer::unfreeze(size_t bucket) {
  buckets_.unfreeze(bucket);
  order_.push_back(bucket);
  order_chosen_ = false;
}

void GradReducer::add(const at::Tensor& loss, torch_ext::BackwardPass::Factors factors,
                      bool retain_graph, bool last_pass, int64_t count) {
  count_ = count;
  require_no_stray_gradient();
  fence_.take();
  reducing_ = buckets_.is_transient() || last_pass;
  is_last_pass_ = last_pass;
  add_pass(loss, factors, retain_graph);
  if (!nested_ || !has_late_gradients()) return;
  nested_->are_known = true;
  add_pass({}, factors, false);  // which takes what is in `.grad`
}

/// Returns whether a nested pass has left a gradient in `.grad`. If buckets are being reduced, all
/// ranks must add another pass together.
bool GradReducer::has_late_gradients() const {
  const bool here = std::ranges::any_of(
      flat_.tensors(), [](const at::Tensor& param) { return param.grad().defined(); });
  if (!reducing_) return here;
  return comm::max_numbers<1>(group_, {here ? 1 : 0}, "backward: the late gradients")[0] != 0;
}

void GradReducer::add_pass(const at::Tensor& loss, torch_ext::BackwardPass::Factors factors,
                           bool retain_graph) {
  torch_ext::BackwardPass pass(loss, flat_.tensors(), *this, nested_ ? &*nested_ : nullptr);
  if (reducing_ && !order_chosen_) choose_order(pass);
  launched_ = 0;
  collectives_left_ = 0;
  for (size_t bucket = 0; bucket < missing_.size(); ++bucket) {
    if (!buckets_.is_transient() && buckets_.is_reduced(bucket)) buckets_.reopen(bucket);
    missing_[bucket] = flat_.buckets()[bucket].layout.members.size();
  }
  run(pass, factors, retain_graph);
  launch_first(ready());
  buckets_.wait_all();
  if (std::ranges::any_of(missing_, [](size_t left) { return left > 0; })) {
    fail("backward ended before every parameter that the loss reaches had its gradient");
  }
}

void GradReducer::run(torch_ext::BackwardPass& pass, torch_ext::BackwardPass::Factors factors,
                      bool retain_graph) {
  std::vector<size_t> hooks;
  std::ranges::transform(flat_.tensors(), std::back_inserter(hooks), torch_ext::hook_count);
  gatherer_.set_reductions(this);
  const auto done = c10::make_scope_exit([this] { gatherer_.set_reductions(nullptr); });
  pass.run(factors, retain_graph);
  gatherer_.finish_pass();
  // A region checks only the tensors that it reads.
  for (size_t param = 0; param < hooks.size(); ++param) {
    if (torch_ext::hook_count(flat_.tensors()[param]) == hooks[param]) continue;
    fail(
        "parameter {} got another hook during backward, as when a checkpointed region calls "
        "register_hook, so that hook would run twice; register it outside the region",
        flat_.params()[param].name());
  }
}

void GradReducer::finish() {
  require_no_stray_gradient();
  fence_.take();
  for (const size_t bucket : order_) buckets_.complete(bucket);
  buckets_.wait_all();
}

void GradReducer::join_stages() {
  if (variance_stats_.defined()) variance_stats_[1].copy_(buckets_.squares());
  for (const size_t param : flat_.tied()) {
    used_[param] = is_used_on_any_stage(flat_, param, used_[param]);
    buckets_.sum_tied(param);
  }
}

void GradReducer::clear() {
  buckets_.clear();
  used_.assign(used_.size(), false);
  if (variance_stats_.defined()) variance_stats_.zero_();
}

GradReducer::Slot GradReducer::open(size_t param) {
  fence_.take();
  used_[param] = true;
  const auto [sum, blank] = buckets_.open(param);
  if (!variance_stats_.defined()) return {sum, blank};
  const auto [entry, added] = unmeasured_.try_emplace(param);
  if (added) entry->second = {blank ? sum : at::empty_like(sum), !blank};
  return {entry->second.first, added};
}

void GradReducer::measure_pass(size_t param) {
  const auto entry = unmeasured_.extract(param);
  if (entry.empty()) return;
  const auto& [gradient, apart] = entry.mapped();
  const Param& record = flat_.params()[param];
  const at::Tensor flat = gradient.as_strided({gradient.numel()}, {1});
  const at::Tensor squares = variance_stats_.new_zeros({});
  Group().reduce_scatter(flat, flat, {.squares = squares});  // one rank only measures
  variance_stats_[0][flat_.buckets()[record.bucket].placement.is_tensor_parallel() ? 1 : 0].add_(
      squares, 1.0 / static_cast<double>(count_));
  if (apart) buckets_.open(param).first.add_(gradient);
}

void GradReducer::complete(size_t param) {
  fence_.take();
  measure_pass(param);
  --missing_[flat_.params()[param].bucket];
  if (!gatherer_.negotiates() && collectives_left_ == 0) launch_first(ready());
}

/// A bucket may be ready before one of the model's collectives on one rank, and after it on
/// another. So until the last of those, reductions start only right after the ranks have
/// synchronized.
void GradReducer::expect_collectives(size_t count) {
  const bool were_in_sync = std::exchange(collectives_left_, count) > 0;
  if (!were_in_sync || !reducing_ || gatherer_.negotiates()) return;
  if (count == 0) return launch_first(ready());
  launch_first(std::ranges::min(comm::gather_numbers(
      group_, std::array{static_cast<int64_t>(ready())}, "backward: the buckets that are ready")));
}

size_t GradReducer::ready() const {
  size_t count = launched_;
  for (size_t at = count; reducing_ && at < order_.size() && missing_[order_[at]] == 0; ++at) {
    if (ends_[at] == at + 1) count = at + 1;
  }
  return count;
}

void GradReducer::launch_first(size_t count) {
  const at::NoGradGuard no_grad;
  fence_.take();
  while (launched_ < count) {
    const size_t first = std::exchange(launched_, ends_[launched_]);
    buckets_.launch(std::span(order_).subspan(first, launched_ - first), is_last_pass_);
  }
}

/// Registration order is only a guess at the order of use, so rank 0's first graph decides.
void GradReducer::choose_order(const torch_ext::BackwardPass& pass) {
  std::vector<uint64_t> priority(missing_.size(), UINT64_MAX);
  for (size_t param = 0; param < flat_.params().size(); ++param) {
    // A parameter that is not reached now may be later, and must not hold back the other buckets.
    uint64_t& lowest = priority[flat_.params()[param].bucket];
    lowest = std::min(lowest, pass.priority(param).value_or(UINT64_MAX));
  }
  std::ranges::replace(priority, UINT64_MAX, 0);
  std::ranges::stable_sort(order_, std::greater{}, [&](size_t bucket) { return priority[bucket]; });
  static_assert(sizeof(size_t) == sizeof(int64_t));
  group_.broadcast(at::from_blob(order_.data(), {std::ssize(order_)}, at::kLong), 0,
                   {"backward: the order of buckets"});
  order_chosen_ = true;
  coalesce_layers();
}

void GradReducer::coalesce_layers() {
  ends_.clear();
  const auto bucket_at = [&](size_t at) -> const Bucket& { return flat_.buckets()[order_[at]]; };
  while (ends_.size() < order_.size()) {
    const Bucket& first = bucket_at(ends_.size());
    size_t end = ends_.size() + 1;
    for (int64_t elements = first.layout.size; first.layer && end < order_.size(); ++end) {
      elements += bucket_at(end).layout.size;
      if (bucket_at(end).layer != first.layer || elements > coalescing_limit_) break;
    }
    ends_.resize(end, end);
  }
}

void GradReducer::require_no_stray_gradient() const {
  for (size_t param = 0; param < flat_.tensors().size(); ++param) {
    if (!flat_.tensors()[param].grad().defined()) continue;
    fail(
        "parameter {} has a gradient that did not come through this engine's backward, and would "
        "be lost; pass every loss to Engine::backward, or drop that gradient with zero_grad()",
        flat_.params()[param].name());
  }
}

}  // namespace deepshard::zero
