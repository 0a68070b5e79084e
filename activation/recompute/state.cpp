#include <deepshard/activation/recompute/state.h>
#include <deepshard/torch_ext/execution_context.h>

#include <mutex>

namespace deepshard {
namespace {

struct StateRegistry {
  std::mutex mutex;
  std::vector<std::pair<std::thread::id, std::weak_ptr<const ReplayedState::Snapshot>>> states;
};

StateRegistry& state_registry() {
  static auto* const registry = new StateRegistry;  // regions may outlive static objects
  return *registry;
}

/// Of the thread that this one works for.
std::vector<std::weak_ptr<const ReplayedState::Snapshot>> registered_states() {
  const std::scoped_lock lock(state_registry().mutex);
  std::vector<std::weak_ptr<const ReplayedState::Snapshot>> own;
  for (const auto& [thread, state] : state_registry().states) {
    if (thread == torch_ext::owner_thread()) own.push_back(state);
  }
  return own;
}

}  // namespace

ReplayedState::ReplayedState(Snapshot snapshot)
    : snapshot_(std::make_shared<Snapshot>(std::move(snapshot))) {
  auto& [mutex, states] = state_registry();
  const std::scoped_lock lock(mutex);
  std::erase_if(states, [](const auto& entry) { return entry.second.expired(); });
  states.emplace_back(torch_ext::owner_thread(), snapshot_);
}

namespace activation {

RecomputeState::Modes RecomputeState::list(std::span<torch::nn::Module* const> roots) {
  std::vector<ModuleMode> modes;
  for (torch::nn::Module* root : roots)
    modes.push_back({{std::shared_ptr<void>(), root}, root->is_training()});
  for (size_t next = 0; next < modes.size(); ++next) {
    for (const auto& child : modes[next].module->children())
      modes.push_back({child, child->is_training()});
  }
  return std::make_shared<const std::vector<ModuleMode>>(std::move(modes));
}

RecomputeState::Modes RecomputeState::refresh(const Modes& modes) {
  const auto holds = [](const ModuleMode& mode) {
    return mode.module->is_training() == mode.training;
  };
  if (std::ranges::all_of(*modes, holds)) return modes;
  std::vector<ModuleMode> now = *modes;
  for (ModuleMode& mode : now) mode.training = mode.module->is_training();
  return std::make_shared<const std::vector<ModuleMode>>(std::move(now));
}

RecomputeState::RecomputeState(std::vector<Modes> modes) : modes_(std::move(modes)) {
  for (const auto& state : registered_states()) {
    if (const auto snapshot = state.lock()) states_.push_back({state, (*snapshot)()});
  }
}

void RecomputeState::run_with(const std::function<void()>& work) const {
  const RecomputeState now = present();
  try {
    apply(now.modes_ != modes_);
    work();
  } catch (...) {
    now.apply(true);
    throw;
  }
  now.apply(true);
}

RecomputeState RecomputeState::present() const {
  RecomputeState now = *this;
  for (Modes& modes : now.modes_) modes = refresh(modes);
  for (State& state : now.states_) {
    if (const auto snapshot = state.source.lock()) state.restore = (*snapshot)();
  }
  return now;
}

void RecomputeState::apply(bool with_modes) const {
  for (const Modes& modes : std::span(modes_).first(with_modes ? modes_.size() : 0)) {
    for (const auto& [module, training] : *modes) {
      if (module->is_training() != training) module->train(training);
    }
  }
  for (const State& state : states_) {
    if (!state.source.expired()) state.restore();
  }
}

}  // namespace activation
}  // namespace deepshard
