#include <deepshard/device/storages.h>
#include <deepshard/zero/grad_guard.h>
#include <fmt/format.h>

namespace deepshard::zero {

GradGuard::GradGuard(const FlatWeights& weights) : flat_(weights) {
  for (size_t i = 0; i < flat_.tensors().size(); ++i) {
    const at::Tensor& weight = flat_.tensors()[i];
    decoys_.push_back(device::hollow_like(weight, weight.scalar_type()));
    device::withhold(decoys_.back().storage(),
                     fmt::format("The gradient of {} is in the engine's buffers, not in .grad. "
                                 "Read it with Engine::gradient, clip it with the config's "
                                 "gradient_clipping, and add to it with Engine::backward.",
                                 flat_.weights()[i].name()));
  }
}

void GradGuard::raise() {
  for (size_t i = 0; i < decoys_.size(); ++i) {
    const at::Tensor& weight = flat_.tensors()[i];
    if (weight.requires_grad() && !weight.grad().defined()) weight.mutable_grad() = decoys_[i];
  }
}

void GradGuard::lower() {
  for (size_t i = 0; i < decoys_.size(); ++i) {
    at::Tensor& gradient = flat_.tensors()[i].mutable_grad();
    if (gradient.defined() && device::have_one_storage(gradient, decoys_[i])) gradient.reset();
  }
}

}  // namespace deepshard::zero
