#include <c10/util/ScopeExit.h>
#include <deepshard/activation/module_snapshot.h>
#include <deepshard/device/versions.h>

#include <algorithm>

namespace deepshard::activation {

ModuleSnapshot::ModuleSnapshot(std::span<torch::nn::Module* const> roots) {
  for (torch::nn::Module* root : roots) add(*root);
}

void ModuleSnapshot::add(torch::nn::Module& module) {
  modes_.push_back({&module, module.is_training()});
  for (const at::Tensor& buffer : module.buffers(false)) {
    const auto is_this = [&](const Buffer& known) { return known.live.is_same(buffer); };
    if (buffer.defined() && std::ranges::none_of(buffers_, is_this)) {
      buffers_.push_back({buffer, buffer.detach().clone()});
    }
  }
  for (const auto& child : module.children()) add(*child);
}

void ModuleSnapshot::revisit(const std::function<void()>& work) const {
  const auto apply = [](const std::vector<Mode>& modes) {
    for (const auto& [module, training] : modes) {
      if (module->is_training() != training) module->train(training);
    }
  };
  std::vector<Mode> modes_now;
  for (const Mode& mode : modes_) modes_now.push_back({mode.module, mode.module->is_training()});
  std::vector<std::pair<at::Tensor, device::VersionStamp>> buffers_now;
  const auto restore = c10::make_scope_exit([&] {
    apply(modes_now);
    for (size_t i = 0; i < buffers_now.size(); ++i) {
      buffers_[i].live.set_data(buffers_now[i].first);
      buffers_now[i].second.rewind();
    }
  });
  apply(modes_);
  for (const auto& [live, before] : buffers_) {
    buffers_now.emplace_back(live.variable_data(), device::VersionStamp(live));
    live.set_data(before.clone());
  }
  work();
}

}  // namespace deepshard::activation
