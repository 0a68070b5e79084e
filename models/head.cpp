#include <ATen/autocast_mode.h>
#include <deepshard/activation/checkpoint.h>
#include <deepshard/common/fail.h>
#include <deepshard/models/head.h>
#include <deepshard/parallel/operators.h>
#include <deepshard/parallel/tensor/replication_check.h>

namespace deepshard::models {
namespace {

constexpr int64_t kIgnoredTarget = -100;

at::Tensor summed_loss(parallel::VocabularyImpl* head, const at::Tensor& states,
                       const at::Tensor& targets) {
  const at::Tensor count = targets.ne(kIgnoredTarget).sum();
  return head->loss(states, targets).masked_fill(count.eq(0), 0).mul(count);  // else it is NaN
}

/// Returns whether the head would hold all logits. Otherwise it makes them in blocks by itself.
bool holds_all_logits(const parallel::VocabularyImpl& head) {
  const c10::DeviceType where = head.weight.device().type();
  return head.group().size() > 1 || head.weight.scalar_type() == at::kHalf ||
         (at::autocast::is_autocast_enabled(where) &&
          at::autocast::get_autocast_dtype(where) == at::kHalf);
}

}  // namespace

at::Tensor loss_of_states(parallel::VocabularyImpl& head, const at::Tensor& states,
                          const at::Tensor& targets, const TokenSplit& split) {
  if (split.is_split() && targets.numel() != split.tokens)
    fail("there are {} targets for {} tokens", targets.numel(), split.tokens);
  const at::Tensor own = split.local(targets, kIgnoredTarget).flatten();
  const std::vector<at::Tensor> tiles =
      holds_all_logits(head) ? tiles_of(states) : std::vector{states};
  if (split.sequence.size() == 1 && tiles.size() == 1) return head.loss(states, own);
  if (split.sequence.size() > 1)
    parallel::require_equal_across_ranks(targets, split.sequence, "the target of the loss");
  std::vector<at::Tensor> sums;
  if (tiles.size() == 1) {
    sums.push_back(summed_loss(&head, states, own));
  } else {
    for (const at::Tensor& wanted : tiles_of(own))
      sums.push_back(checkpoint({.name = "a tile of the loss", .selective = false}, summed_loss,
                                &head, tiles[sums.size()], wanted));
  }
  return parallel::sum(at::stack(sums).sum(), split.sequence).div(targets.ne(kIgnoredTarget).sum());
}

at::Tensor logits_of_states(parallel::VocabularyImpl& head, const at::Tensor& states,
                            const TokenSplit& split) {
  return parallel::gather(head.logits(split.join(states)), head.group()).narrow(-1, 0, head.size());
}

}  // namespace deepshard::models
