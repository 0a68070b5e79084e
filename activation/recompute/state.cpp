#include <deepshard/activation/recompute/state.h>
#include <deepshard/torch_ext/execution_context.h>
#include <deepshard/torch_ext/saved_tensor_hooks.h>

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

/// Returns the states that were registered by the thread that this one works for.
std::vector<std::weak_ptr<const ReplayedState::Snapshot>> registered_states() {
  const std::scoped_lock lock(state_registry().mutex);
  std::vector<std::weak_ptr<const ReplayedState::Snapshot>> registered;
  for (const auto& [thread, state] : state_registry().states) {
    if (thread == torch_ext::owner_thread()) registered.push_back(state);
  }
  return registered;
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

RecomputeState RecomputeState::without_first_modes() const {
  RecomputeState rest = *this;
  rest.modes_.erase(rest.modes_.begin());
  return rest;
}

RecomputeState RecomputeState::present() const {
  RecomputeState now = *this;
  for (Modes& modes : now.modes_) modes = modes->present();
  for (State& state : now.states_) {
    if (const auto snapshot = state.source.lock()) state.restore = (*snapshot)();
  }
  return now;
}

void RecomputeState::apply(bool with_modes) const {
  for (const Modes& modes : std::span(modes_).first(with_modes ? modes_.size() : 0))
    modes->restore();
  for (const State& state : states_) {
    if (!state.source.expired()) state.restore();
  }
}

bool PassModes::are_unchanged() {
  const int id = torch_ext::BackwardState::current().id;
  if (id < 0) return false;
  const std::scoped_lock lock(mutex_);
  if (std::exchange(backward_id_, id) != id) {
    are_unchanged_ = snapshot_->present() == snapshot_;
    if (are_unchanged_) torch_ext::after_backward([modes = snapshot_] { modes->restore(); });
  }
  return are_unchanged_;
}

}  // namespace activation
}  // namespace deepshard
