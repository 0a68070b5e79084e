#pragma once

#include <deepshard/activation/replayed_state.h>
#include <torch/nn/module.h>

#include <span>
#include <vector>

namespace deepshard::activation {

/// This thread's registered states, and the train/eval modes of some modules and their descendants.
class RecomputeState {
 public:
  struct ModuleMode {
    std::shared_ptr<torch::nn::Module> module;
    bool training;
  };
  /// Parents first, because `train` reaches descendants.
  using Modes = std::shared_ptr<const std::vector<ModuleMode>>;

  /// The roots must outlive the list.
  static Modes list(std::span<torch::nn::Module* const> roots);
  /// The present modes of those modules: the same list, unless one has changed.
  static Modes refresh(const Modes& modes);

  explicit RecomputeState(std::vector<Modes> modes);
  explicit RecomputeState(std::span<torch::nn::Module* const> roots)
      : RecomputeState(std::vector{list(roots)}) {}

  /// Runs `work` with those, then puts the present ones back.
  void run_with(const std::function<void()>& work) const;

 private:
  struct State {
    std::weak_ptr<const ReplayedState::Snapshot> source;
    ReplayedState::Restore restore;
  };

  RecomputeState present() const;
  void apply(bool with_modes) const;

  std::vector<Modes> modes_;
  std::vector<State> states_;
};

}  // namespace deepshard::activation
