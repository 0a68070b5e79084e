#include <deepshard/activation/recompute/saved_matmuls.h>
#include <deepshard/torch_ext/geometry.h>

#include <algorithm>

namespace deepshard::activation {

void SavedMatmuls::dispatch(torch_ext::OperatorCall& call) {
  if (recomputing_) {
    if (calls_.empty()) return call.run();
    std::vector<at::Tensor> outputs = std::move(calls_.front().outputs);
    calls_.pop_front();
    return outputs.empty() ? call.run() : call.set_results(std::move(outputs));
  }
  call.run();
  Call& saved = calls_.emplace_back();
  if (!std::ranges::all_of(call.values(), [](const c10::IValue& output) {
        return torch_ext::has_plain_storage(output.toTensor());
      }))
    return;
  if (use_ == Use::head) {
    thread_local std::weak_ptr<void> held_head;
    if (!held_head.expired()) return;
    held_head = saved.held_head = std::make_shared<bool>();
  }
  for (const c10::IValue& value : call.values()) {
    const at::Tensor& output = value.toTensor();
    // A region may go on to edit an output. The head edits its own only in backward.
    saved.outputs.push_back(use_ == Use::head ? output.tensor_data() : output.clone());
    if (store_ != nullptr && use_ == Use::selective)
      saved.tracked.push_back(store_->track_matmul_output(output));
  }
}

SavedMatmuls SavedMatmuls::take() {
  SavedMatmuls taken(use_, store_);
  taken.calls_.swap(calls_);
  taken.recomputing_ = true;
  return taken;
}

int64_t SavedMatmuls::bytes() const {
  int64_t total = 0;
  for (const Call& call : calls_) {
    for (const at::Tensor& output : call.outputs) total += static_cast<int64_t>(output.nbytes());
  }
  return total;
}

}  // namespace deepshard::activation
