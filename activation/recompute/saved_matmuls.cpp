#include <deepshard/activation/recompute/saved_matmuls.h>
#include <deepshard/torch_ext/geometry.h>

namespace deepshard::activation {

void SavedMatmuls::dispatch(torch_ext::OperatorCall& call) {
  if (recomputing_) {
    if (outputs_.empty()) return call.run();
    at::Tensor saved = std::move(outputs_.front().tensor);
    outputs_.pop_front();
    return saved.defined() ? call.set_result(std::move(saved)) : call.run();
  }
  call.run();
  const at::Tensor& output = call.values().front().toTensor();
  Output& saved = outputs_.emplace_back();
  if (!torch_ext::has_plain_storage(output)) return;
  // The output is copied, because the region may go on to edit it.
  saved = {output.clone(), store_ != nullptr ? store_->track_matmul_output(output) : nullptr};
}

SavedMatmuls SavedMatmuls::take() {
  SavedMatmuls taken(store_);
  taken.outputs_.swap(outputs_);
  taken.recomputing_ = true;
  return taken;
}

int64_t SavedMatmuls::bytes() const {
  int64_t total = 0;
  for (const Output& output : outputs_)
    total += output.tensor.defined() ? static_cast<int64_t>(output.tensor.nbytes()) : 0;
  return total;
}

}  // namespace deepshard::activation
