#include <deepshard/activation/recompute/saved_tensors.h>

namespace deepshard::activation {

std::shared_ptr<SavedTensors::Saved> SavedTensors::add(const at::Tensor& tensor) {
  auto saved = std::make_shared<Saved>(Saved{torch_ext::VersionStamp(tensor), tensor.scalar_type(),
                                             tensor.numel(), tensor.tensor_data()});
  all_.push_back(saved);
  return saved;
}

void SavedTensors::drop() {
  for (const auto& weak : all_) {
    if (const auto saved = weak.lock()) saved->tensor.reset();
  }
}

bool SavedTensors::match(const std::vector<at::Tensor>& values) const {
  if (values.size() != all_.size()) return false;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto saved = all_[i].lock();
    if (saved && (values[i].scalar_type() != saved->type || values[i].numel() != saved->elements))
      return false;
  }
  return true;
}

void SavedTensors::refill(std::vector<at::Tensor> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (const auto saved = all_[i].lock()) saved->tensor = std::move(values[i]);
  }
}

void SavedTensors::begin_use(const void* node) {
  if (std::exchange(user_, node) == node) return;
  for (const auto& weak : std::exchange(used_, {})) {
    if (const auto saved = weak.lock()) saved->tensor.reset();
  }
}

}  // namespace deepshard::activation
