#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/util/ScopeExit.h>
#include <deepshard/device/ambient_state.h>

#include <algorithm>

namespace deepshard::device {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

/// Leaves in each pair the state that it replaced.
void swap_states(std::vector<std::pair<at::Generator, at::Tensor>>& generators) {
  for (auto& [generator, state] : generators) {
    const at::Tensor wanted = std::exchange(state, state_of(generator));
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(wanted);
  }
}

}  // namespace

AmbientState::AmbientState(std::span<const at::Tensor> tensors) {
  std::vector<at::Device> devices{at::Device(at::kCPU)};
  for (const at::Tensor& tensor : tensors) {
    if (std::ranges::count(devices, tensor.device()) == 0) devices.push_back(tensor.device());
  }
  for (const at::Device device : devices) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    generators_.emplace_back(generator, state_of(generator));
  }
}

void AmbientState::revisit(const std::function<void()>& work) const {
  const at::ThreadLocalStateGuard thread(thread_);
  const TuningScope tuning(tuning_);
  auto generators = generators_;
  swap_states(generators);
  const auto restore = c10::make_scope_exit([&] { swap_states(generators); });
  work();
}

}  // namespace deepshard::device
