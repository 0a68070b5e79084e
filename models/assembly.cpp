#include <deepshard/common/fail.h>
#include <deepshard/models/assembly.h>
#include <deepshard/parallel/operators.h>

namespace deepshard::models {

at::Tensor run_head(parallel::VocabularyImpl& head,
                    const std::vector<at::Tensor>& states_and_targets) {
  const at::Tensor& states = states_and_targets.front();
  if (states_and_targets.size() > 2) fail("a language model takes one tensor of targets");
  if (states_and_targets.size() == 2) return head.loss(states.flatten(0, 1), states_and_targets[1]);
  return parallel::gather(head.logits(states), head.group()).narrow(-1, 0, head.size());
}

}  // namespace deepshard::models
