#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <deepshard/common/fail.h>
#include <deepshard/device/deferred_asserts.h>
#include <deepshard/kernels/cpu_options.h>
#include <deepshard/kernels/cross_entropy.h>
#include <deepshard/kernels/linear_cross_entropy.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/replication_check.h>
#include <deepshard/parallel/tensor/vocabulary.h>
#include <deepshard/torch_ext/dispatch_mode.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>

namespace deepshard::parallel {
namespace {

/// Refuses ids outside the vocabulary, which would belong to no rank and silently count as zeros.
void require_in_vocabulary(const at::Tensor& ids, int64_t vocabulary) {
  const torch_ext::NoDispatchGuard no_dispatch;  // a recomputation may check differently
  const at::Tensor out_of_range = ids.lt(0).logical_or(ids.ge(vocabulary));
  if (device::DeferredAsserts* deferred = device::deferred_asserts(ids.device()))
    return deferred->add(out_of_range.any(),
                         fmt::format("a token is outside the vocabulary of {}", vocabulary));
  if (!out_of_range.any().item<bool>()) return;
  fail("the token {} is outside the vocabulary of {}",
       ids.masked_select(out_of_range)[0].item<int64_t>(), vocabulary);
}

constexpr const char* kTargets = "the target of parallel::cross_entropy";

/// Returns the rows that the loss does not ignore, or nothing if those are all. One row stays in
/// any case, so that the weight is still read and gets a gradient.
at::Tensor trained_rows(const at::Tensor& targets, int64_t ignore_index) {
  const at::Tensor rows = targets.flatten().ne(ignore_index).nonzero().squeeze(1);
  if (rows.numel() == targets.numel()) return {};
  return rows.numel() == 0 ? rows.new_zeros({1}) : rows;
}

struct LocalIds {
  LocalIds(const at::Tensor& ids, int64_t range, const Group& group)
      : rows(ids.sub(group.rank() * range)) {
    on_other_rank = rows.lt(0).logical_or(rows.ge(range));
    rows = rows.masked_fill(on_other_rank, 0);
  }

  at::Tensor rows;
  at::Tensor on_other_rank;
};

}  // namespace

VocabularyImpl::VocabularyImpl(const at::Tensor& full, Group group, int64_t padding_id)
    : SplitModule(std::move(group)), size_(full.size(0)), padding_id_(padding_id) {
  weight = register_split("weight", full, {.pad = true});
}

VocabularyImpl::VocabularyImpl(const torch::nn::Embedding& full, Group group)
    : VocabularyImpl(full->weight, std::move(group)) {
  const auto& options = full->options;
  if (options.max_norm() || options.scale_grad_by_freq() || options.sparse()) {
    fail(
        "a split vocabulary supports none of max_norm, scale_grad_by_freq and sparse; turn them "
        "off");
  }
  padding_id_ = options.padding_idx().value_or(-1);
  weight.set_requires_grad(full->weight.requires_grad());
}

at::Tensor VocabularyImpl::forward(const at::Tensor& ids) {
  if (group().size() == 1) return at::embedding(weight, ids, padding_id_);
  require_replicated(ids);
  require_in_vocabulary(ids, size_);
  const int64_t range = weight.size(0);
  const LocalIds local(ids, range, group());
  const bool pads = padding_id_ >= 0 && padding_id_ / range == group().rank();
  const at::Tensor found = at::embedding(weight, local.rows, pads ? padding_id_ % range : -1);
  return sum(found.masked_fill(local.on_other_rank.unsqueeze(-1), 0), group());
}

at::Tensor VocabularyImpl::logits(const at::Tensor& hidden) {
  require_replicated(hidden);
  const torch_ext::DispatchModeGuard no_fp8(torch_ext::DispatchLevel::linear,
                                            nullptr);  // the softmax would magnify its error
  return kernels::soft_cap(at::linear(share(hidden, group()), weight), logit_cap);
}

at::Tensor VocabularyImpl::loss(const at::Tensor& hidden, const at::Tensor& targets,
                                int64_t ignore_index) {
  const torch_ext::CpuOptions options = torch_ext::current_cpu_options();
  if (!options.fused_kernels || targets.device() != weight.device() ||
      targets.scalar_type() != at::kLong || hidden.dim() == 0 ||
      hidden.size(-1) != weight.size(1) || hidden.numel() != targets.numel() * weight.size(1))
    return cross_entropy(logits(hidden), targets, size_, group(), ignore_index);
  // On a GPU, counting the rows would make the host wait.
  if (weight.is_cpu() && !options.has_budget) {
    if (group().size() > 1) require_equal_across_ranks(targets, group(), kTargets);
    if (const at::Tensor rows = trained_rows(targets, ignore_index); rows.defined()) {
      return loss_of_all_rows(hidden.reshape({-1, weight.size(1)}).index_select(0, rows),
                              targets.flatten().index_select(0, rows), ignore_index);
    }
  }
  return loss_of_all_rows(hidden, targets, ignore_index);
}

at::Tensor VocabularyImpl::loss_of_all_rows(const at::Tensor& hidden, const at::Tensor& targets,
                                            int64_t ignore_index) {
  if (group().size() > 1 || !kernels::fits_head_loss(hidden, weight))
    return cross_entropy(logits(hidden), targets, size_, group(), ignore_index);

  const at::Tensor ignored = targets.flatten().eq(ignore_index);
  const at::Tensor ids = targets.flatten().masked_fill(ignored, 0);
  require_in_vocabulary(ids, size_);
  // A GPU's fastest matmuls need aligned rows, which GPT-2's 50,257 logits are not.
  constexpr int64_t kAligned = 64;
  const int64_t padding = weight.is_cpu() ? 0 : (kAligned - size_ % kAligned) % kAligned;
  const at::Tensor padded = padding == 0 ? weight : at::constant_pad_nd(weight, {0, 0, 0, padding});
  const torch_ext::DispatchModeGuard no_fp8(torch_ext::DispatchLevel::linear, nullptr);
  return kernels::head_loss({hidden.reshape({targets.numel(), weight.size(1)}), padded, size_,
                             ids.clamp(0, size_ - 1), ignored, logit_cap})
      .div(ignored.logical_not().sum());
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t vocabulary,
                         const Group& group, int64_t ignore_index) {
  const int64_t range = (vocabulary + group.size() - 1) / group.size();
  if (logits.dim() == 0 || logits.size(-1) != range || logits.numel() != targets.numel() * range) {
    fail(
        "parallel::cross_entropy needs {} logits for each target, which is this rank's range of a "
        "vocabulary of {}",
        range, vocabulary);
  }
  const at::Tensor rows = logits.reshape({targets.numel(), range});
  if (group.size() == 1) {
    return at::cross_entropy_loss(rows.to(c10::promoteTypes(logits.scalar_type(), at::kFloat)),
                                  targets.flatten(), {}, at::Reduction::Mean, ignore_index);
  }

  require_equal_across_ranks(targets, group, kTargets);
  const at::Tensor ignored = targets.flatten().eq(ignore_index);
  const at::Tensor ids = targets.flatten().masked_fill(ignored, 0);
  require_in_vocabulary(ids, vocabulary);
  const LocalIds local(ids, range, group);
  const int64_t real = std::clamp<int64_t>(vocabulary - group.rank() * range, 0, range);
  const std::vector<at::Tensor> terms =
      kernels::split_loss_terms({rows, real, local.rows}).unbind();
  const at::Tensor chosen = terms[1].masked_fill(local.on_other_rank, 0);
  const at::Tensor all =
      gather(at::stack({terms[0], chosen}).unsqueeze(-1), group);  // [2, rows, ranks]
  const at::Tensor losses = all[0].logsumexp(1).sub(all[1].sum(1));
  return losses.masked_fill(ignored, 0).sum().div(ignored.logical_not().sum());
}

}  // namespace deepshard::parallel
