#include <deepshard/activation/snapshots.h>

namespace deepshard {
namespace {

thread_local std::vector<std::weak_ptr<const ReplayedState::Snapshot>> registered_states;

}  // namespace

ReplayedState::ReplayedState(Snapshot snapshot)
    : snapshot_(std::make_shared<Snapshot>(std::move(snapshot))) {
  std::erase_if(registered_states, [](const auto& state) { return state.expired(); });
  registered_states.emplace_back(snapshot_);
}

namespace activation {

Snapshots::Snapshots(std::span<torch::nn::Module* const> roots) {
  for (torch::nn::Module* root : roots) add({std::shared_ptr<void>(), root});
  for (const auto& state : registered_states) {
    if (const auto snapshot = state.lock()) states_.push_back({state, (*snapshot)()});
  }
}

void Snapshots::revisit(const std::function<void()>& work) const {
  const Snapshots now = present();
  try {
    apply();
    work();
  } catch (...) {
    now.apply();
    throw;
  }
  now.apply();
}

void Snapshots::add(const std::shared_ptr<torch::nn::Module>& module) {
  modes_.push_back({module, module->is_training()});
  for (const auto& child : module->children()) add(child);
}

Snapshots Snapshots::present() const {
  Snapshots now = *this;
  for (Mode& mode : now.modes_) mode.training = mode.module->is_training();
  for (State& state : now.states_) {
    if (const auto snapshot = state.source.lock()) state.restore = (*snapshot)();
  }
  return now;
}

void Snapshots::apply() const {
  for (const auto& [module, training] : modes_) {
    if (module->is_training() != training) module->train(training);
  }
  for (const State& state : states_) {
    if (!state.source.expired()) state.restore();
  }
}

}  // namespace activation
}  // namespace deepshard
