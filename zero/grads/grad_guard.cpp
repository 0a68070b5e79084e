#include <deepshard/torch_ext/storages.h>
#include <deepshard/zero/grads/grad_guard.h>
#include <fmt/format.h>

namespace deepshard::zero {

GradGuard::GradGuard(const FlatParams& params) : flat_(params) {
  for (size_t i = 0; i < flat_.tensors().size(); ++i) {
    const at::Tensor& param = flat_.tensors()[i];
    sentinels_.push_back(torch_ext::unallocated_like(param, param.scalar_type()));
    torch_ext::free_storage(
        sentinels_.back().storage(),
        fmt::format("The gradient of {} is in the engine's buffers, not in .grad. "
                    "Read it with Engine::gradient, clip it with the config's "
                    "gradient_clipping, and add to it with Engine::backward.",
                    flat_.params()[i].name()));
  }
}

void GradGuard::arm() {
  for (size_t i = 0; i < sentinels_.size(); ++i) {
    const at::Tensor& param = flat_.tensors()[i];
    if (!param.requires_grad() || param.grad().defined()) continue;
    param.mutable_grad() = sentinels_[i];
    armed_.push_back(i);
  }
}

std::map<std::string, bool> GradGuard::cleared_by_name() const {
  std::map<std::string, bool> cleared;
  for (const size_t i : armed_)
    cleared[flat_.params()[i].name()] = !flat_.tensors()[i].grad().defined();
  return cleared;
}

void GradGuard::disarm() {
  armed_.clear();
  for (size_t i = 0; i < sentinels_.size(); ++i) {
    at::Tensor& gradient = flat_.tensors()[i].mutable_grad();
    if (gradient.defined() && torch_ext::shares_storage(gradient, sentinels_[i])) gradient.reset();
  }
}

}  // namespace deepshard::zero
